{{- $this := list $ "gateway" }}
{{- with .Values.gateway }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "latentgate.metadata" $this | nindent 2 }}
spec:
  replicas: {{ .replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "latentgate.labels" $this | nindent 6 }}
  template:
    metadata:
      {{- include "latentgate.podMetadata" $this | nindent 6 }}
    spec:
      {{- include "latentgate.pod" (list $ 10001) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .drainSeconds 5 }}
      nodeSelector: {{ toJson .nodeSelector }}
      tolerations: {{ toJson .tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "latentgate.labels" $this | nindent 14 }}
      containers:
        - name: gateway
          args:
            - gateway
            {{- /* Named here, a model's jobs queue while its pool is at zero. */}}
            {{- range $.Values.models }}
            - {{ print "--model=" .model | quote }}
            {{- end }}
            {{- range .args }}
            - {{ quote . }}
            {{- end }}
          {{- include "latentgate.container" $this | nindent 10 }}
            - name: LATENTGATE_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "latentgate.secret" $ }}, key: api-keys}
            {{- if $.Values.ingress.enabled }}
            # So that an image's URL has the scheme that the client used.
            - {name: FORWARDED_ALLOW_IPS, value: "*"}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 9090}
          startupProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          lifecycle:
            preStop: # new requests arrive until every proxy has heard that this pod is going
              exec: {command: [sleep, "5"]}
          resources: {{ toJson .resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "latentgate.metadata" $this | nindent 2 }}
spec:
  selector:
    {{- include "latentgate.labels" $this | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
{{ include "latentgate.budget" $this }}
