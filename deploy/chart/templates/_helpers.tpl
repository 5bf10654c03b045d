{{/* Leaves room for the longest suffix, a pool's, within a name's 63 characters. */}}
{{- define "latentgate.name" -}}
{{- $name := printf "%s-latentgate" .Release.Name }}
{{- if contains "latentgate" .Release.Name }}{{ $name = .Release.Name }}{{ end }}
{{- if gt (len $name) 35 }}
{{- $name = printf "%s-%s" (trunc 28 $name) (sha256sum $name | trunc 6) }}
{{- end }}
{{- $name }}
{{- end }}

{{- define "latentgate.release" -}}
app.kubernetes.io/name: latentgate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "latentgate.labels" -}}
{{ include "latentgate.release" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "latentgate.metadata" -}}
name: {{ include "latentgate.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "latentgate.labels" . | nindent 2 }}
{{- end }}

{{- define "latentgate.secret" -}}
{{ .Values.secrets.existing | default (printf "%s-secrets" (include "latentgate.name" .)) }}
{{- end }}

{{/* With its namespace, since KEDA connects from another. */}}
{{- define "latentgate.redisAddress" -}}
{{- with .Values.redis.external }}
{{- if .host }}{{ .host }}:{{ .port }}
{{- else }}{{ include "latentgate.name" $ }}-redis.{{ $.Release.Namespace }}.svc:6379
{{- end }}
{{- end }}
{{- end }}

{{/* A pod's metadata. The checksum restarts it when a secret in the values changes. */}}
{{- define "latentgate.podMetadata" -}}
labels:
  {{- include "latentgate.labels" . | nindent 2 }}
annotations:
  checksum/secrets: {{ (first .).Values.secrets | toJson | sha256sum | quote }}
{{- end }}

{{/* Takes (list $ uid). */}}
{{- define "latentgate.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false # a Service named latentgate would set LATENTGATE_PORT
securityContext:
  runAsNonRoot: true
  runAsUser: {{ last . }}
  runAsGroup: {{ last . }}
  fsGroup: {{ last . }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "latentgate.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* What a gateway's and a worker's pod share. Takes (list $ values), and ends in `volumes`. */}}
{{- define "latentgate.ownPod" -}}
{{ include "latentgate.pod" (list (first .) 10001) }}
{{- with last . }}
{{- with .runtimeClassName }}
runtimeClassName: {{ quote . }}
{{- end }}
nodeSelector: {{ toJson .nodeSelector }}
tolerations: {{ toJson .tolerations }}
volumes:
  - {name: tmp, emptyDir: {}}
  {{- range .volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "latentgate.redisEnv" -}}
{{- $external := .Values.redis.external -}}
LATENTGATE_REDIS_URL:
  value: "redis{{ if $external.tls }}s{{ end }}://{{ with $external.username }}{{ urlquery . }}@{{ end }}{{ include "latentgate.redisAddress" . }}/{{ $external.database }}"
LATENTGATE_REDIS_PASSWORD:
  valueFrom:
    secretKeyRef: {name: {{ include "latentgate.secret" . }}, key: redis-password}
{{- end }}

{{/*
What their containers share. Takes (list $ target values env), and ends in `volumeMounts`.
`env` is YAML, by name. A variable in the values replaces the chart's of that name.
*/}}
{{- define "latentgate.container" -}}
{{- $ := first . }}
{{- $values := index . 2 }}
{{- $env := merge (fromYaml (last .)) (include "latentgate.redisEnv" $ | fromYaml) }}
{{- range $values.env }}{{ $env = omit $env .name }}{{ end }}
{{- $repository := required "set image.repository to where you pushed the images" $.Values.image.repository -}}
image: {{ printf "%s-%s:%s" $repository (index . 1) ($.Values.image.tag | default $.Chart.AppVersion) | quote }}
terminationMessagePolicy: FallbackToLogsOnError
{{ include "latentgate.confined" $ }}
readinessProbe:
  httpGet: {path: /ready, port: metrics}
  periodSeconds: 5
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /health, port: metrics}
  timeoutSeconds: 10
envFrom: {{ toJson $values.envFrom }}
env:
  {{- range $name, $source := $env }}
  - {{ set $source "name" $name | toJson }}
  {{- end }}
  {{- range $values.env }}
  - {{ toJson . }}
  {{- end }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  {{- range $values.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "latentgate.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "latentgate.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "latentgate.labels" . | nindent 6 }}
{{- end }}
