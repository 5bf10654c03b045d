{{- define "latentgate.namespace" -}}
- namespaceSelector:
    matchLabels: {kubernetes.io/metadata.name: {{ quote . }}}
{{- end }}

{{- /* Takes (list $ component), and ends in the one rule of `ingress`. */}}
{{- define "latentgate.policy" -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "latentgate.metadata" . | nindent 2 }}
spec:
  policyTypes: [Ingress]
  podSelector:
    matchLabels:
      {{- if eq (last .) "metrics" }}
      {{- include "latentgate.release" (first .) | nindent 6 }}
      {{- else }}
      {{- include "latentgate.labels" . | nindent 6 }}
      {{- end }}
  ingress:
{{- end }}

{{- if .Values.networkPolicy.enabled }}
# This one selects every pod of the release, so all is closed that the three do not open.
{{ include "latentgate.policy" (list $ "metrics") }}
    - ports: [{port: 9090}]
      from:
        {{- include "latentgate.namespace" .Values.monitoring.namespace | nindent 8 }}
---
{{ include "latentgate.policy" (list $ "gateway") }}
    - ports: [{port: 8000}]
      from: {{ toJson .Values.networkPolicy.clients }}
{{- if not .Values.redis.external.host }}
---
{{ include "latentgate.policy" (list $ "redis") }}
    - ports: [{port: 6379}]
      from:
        - podSelector:
            matchLabels:
              {{- include "latentgate.release" $ | nindent 14 }}
        {{- if .Values.keda.enabled }}
        {{- include "latentgate.namespace" .Values.keda.namespace | nindent 8 }}
        {{- end }}
{{- end }}
{{- end }}
