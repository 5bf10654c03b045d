{{/* Takes (list (list $ component) pool). */}}
{{- define "latentgate.scaler" -}}
{{- $this := first . }}
{{- $ := first $this }}
{{- $pool := last . -}}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "latentgate.metadata" $this | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "latentgate.name" $ }}-{{ last $this }}
  minReplicaCount: {{ $pool.autoscaling.min }}
  maxReplicaCount: {{ $pool.autoscaling.max }}
  cooldownPeriod: {{ $pool.autoscaling.idleSeconds }}
  pollingInterval: 5
  advanced:
    horizontalPodAutoscalerConfig: # KEDA's own name for it could pass 63 characters
      name: {{ include "latentgate.name" $ }}-{{ last $this }}
  triggers:
    # Given a set, this scaler reads its size. This one holds the waiting and the running jobs.
    - type: redis
      metadata:
        address: {{ include "latentgate.redisAddress" $ | quote }}
        databaseIndex: {{ quote $.Values.redis.external.database }}
        enableTLS: {{ quote $.Values.redis.external.tls }}
        {{- with $.Values.redis.external.username }}
        username: {{ quote . }}
        {{- end }}
        listName: {{ print "latentgate:v1:open:" ($pool.servedModelName | default $pool.model) | quote }}
        listLength: {{ quote $pool.autoscaling.jobsPerWorker }}
      authenticationRef:
        name: {{ include "latentgate.name" $ }}-redis
{{- end }}
