{{- if .Values.monitoring.enabled }}
{{- $this := list $ "metrics" }}
{{- $metadata := include "latentgate.metadata" $this | fromYaml }}
{{- $_ := merge $metadata.labels .Values.monitoring.labels }}
apiVersion: v1
kind: Service
metadata:
  {{- include "latentgate.metadata" $this | nindent 2 }}
spec:
  clusterIP: None
  selector: # Redis has no port of this name, which leaves it out
    {{- include "latentgate.release" $ | nindent 4 }}
  ports:
    - {name: metrics, port: 9090, targetPort: metrics}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "latentgate.labels" $this | nindent 6 }}
  endpoints:
    - {port: metrics, interval: 15s}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "latentgate.metadata" (list $ "dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  latentgate.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
