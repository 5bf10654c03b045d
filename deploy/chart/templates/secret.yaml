{{- with .Values.secrets }}
{{- if not .existing }}
{{- $password := .redisPassword }}
{{- if not (or $password $.Values.redis.external.host) }}
{{- fail "set secrets.existing, or secrets.apiKeys and secrets.redisPassword" }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "latentgate.metadata" (list $ "secrets") | nindent 2 }}
data:
  api-keys: {{ join "," .apiKeys | required "set secrets.apiKeys, or secrets.existing" | b64enc | quote }}
  redis-password: {{ b64enc $password | quote }}
  {{- with .hfToken }}
  hf-token: {{ b64enc . | quote }}
  {{- end }}
{{- end }}
{{- end }}
