{{- if .Values.keda.enabled }}
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  {{- include "latentgate.metadata" (list $ "redis") | nindent 2 }}
spec:
  secretTargetRef:
    - {parameter: password, name: {{ include "latentgate.secret" $ }}, key: redis-password}
{{- end }}
