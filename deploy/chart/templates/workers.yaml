{{- $seen := dict }}
{{- range .Values.models }}
{{- if hasKey $seen .name }}{{ fail (printf "two entries of models are named %s" .name) }}{{ end }}
{{- $_ := set $seen .name true }}
{{- $this := list $ (print "worker-" .name) }}
{{- with mergeOverwrite (deepCopy $.Values.pool) . }}
{{- $resources := .resources }}
{{- if .gpus }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict "nvidia.com/gpu" .gpus)) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "latentgate.metadata" $this | nindent 2 }}
spec:
  {{- if not $.Values.keda.enabled }}
  replicas: {{ .replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .startupSeconds 600 }}
  strategy:
    {{- if .gpus }}
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # there may be no GPU to spare; jobs wait
    {{- else }}
    rollingUpdate: {maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels:
      {{- include "latentgate.labels" $this | nindent 6 }}
  template:
    metadata:
      {{- include "latentgate.podMetadata" $this | nindent 6 }}
    spec:
      {{- include "latentgate.pod" (list $ 10001) | nindent 6 }}
      terminationGracePeriodSeconds: 30 # on SIGTERM it hands its jobs to the others at once
      nodeSelector: {{ toJson .nodeSelector }}
      tolerations:
        {{- $gpu := dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule" }}
        {{- ternary (append .tolerations $gpu) .tolerations (gt (int .gpus) 0) | toYaml | nindent 8 }}
      containers:
        - name: worker
          args: {{ concat (list "worker" (print "--model=" .model)) .args | toJson }}
          {{- include "latentgate.container" (list $ (ternary "worker-cuda" "worker-cpu" (gt (int .gpus) 0))) | nindent 10 }}
            # By itself it would count the node's cores, and be throttled.
            - name: LATENTGATE_THREADS
              valueFrom:
                resourceFieldRef:
                  resource: {{ if dig "limits" "cpu" "" $resources }}limits{{ else }}requests{{ end }}.cpu
                  divisor: "1"
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "latentgate.secret" $ }}, key: hf-token, optional: true}
          ports:
            - {name: metrics, containerPort: 9090}
          startupProbe:
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add .startupSeconds 4) 5 }}
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: cache, mountPath: /cache}
            {{- range .volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: cache
          {{- if .cacheClaim }}
          persistentVolumeClaim: {claimName: {{ quote .cacheClaim }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- range .volumes }}
        - {{ toJson . }}
        {{- end }}
---
{{ include "latentgate.budget" $this }}
{{- if $.Values.keda.enabled }}
---
{{ include "latentgate.scaler" (list $this .) }}
{{- end }}
{{- end }}
{{- end }}
