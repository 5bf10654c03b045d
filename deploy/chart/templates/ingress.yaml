{{- with .Values.ingress }}
{{- if .enabled }}
{{- $host := required "set ingress.host" .host | quote }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "latentgate.metadata" (list $ "gateway") | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .tlsSecret }}
  tls:
    - {hosts: [{{ $host }}], secretName: {{ quote . }}}
  {{- end }}
  rules:
    - host: {{ $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "latentgate.name" $ }}-gateway
                port: {name: http}
{{- end }}
{{- end }}
