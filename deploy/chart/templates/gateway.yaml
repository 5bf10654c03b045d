{{- define "latentgate.gatewayEnv" -}}
LATENTGATE_API_KEY:
  valueFrom:
    secretKeyRef: {name: {{ include "latentgate.secret" . }}, key: api-keys}
{{- if or .Values.ingress.enabled .Values.httpRoute.enabled }}
FORWARDED_ALLOW_IPS: {value: "*"} # so that an image's URL has the scheme that the client used
{{- end }}
{{- end }}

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
      {{- include "latentgate.ownPod" (list $ .) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .drainSeconds 5 }}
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
            - {{ print "--model=" (.servedModelName | default .model) | quote }}
            {{- end }}
            {{- range .args }}
            - {{ quote . }}
            {{- end }}
          {{- include "latentgate.container" (list $ "gateway" . (include "latentgate.gatewayEnv" $)) | nindent 10 }}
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
          resources: {{ include "latentgate.resources" (list "gateway" .) }}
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
