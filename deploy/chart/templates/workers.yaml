{{- /* Takes (list $ resources). */}}
{{- define "latentgate.workerEnv" -}}
HF_TOKEN:
  valueFrom:
    secretKeyRef: {name: {{ include "latentgate.secret" (first .) }}, key: hf-token, optional: true}
{{- if not (dig "limits" "cpu" "" (last .)) }}
LATENTGATE_THREADS: # with no limit to read, it would count the node's cores
  valueFrom:
    resourceFieldRef: {resource: requests.cpu, divisor: "1"}
{{- end }}
{{- end }}

{{- $seen := dict }}
{{- range .Values.models }}
{{- if hasKey $seen .name }}{{ fail (printf "two entries of models are named %s" .name) }}{{ end }}
{{- $_ := set $seen .name true }}
{{- $this := list $ (print "worker-" .name) }}
{{- with mergeOverwrite (deepCopy $.Values.pool) . }}
{{- $target := ternary "worker-cuda" "worker-cpu" (gt (int .gpus) 0) }}
{{- $args := list "worker" (print "--model=" .model) }}
{{- if regexMatch "(?i)served.model.name" (toJson (list .args .env)) }}
{{- fail (printf "give the name of %s in servedModelName, so that gateways and KEDA know it too" .name) }}
{{- end }}
{{- with .servedModelName }}{{ $args = append $args (print "--served-model-name=" .) }}{{ end }}
{{- if .gpus }}
{{- $_ := mergeOverwrite . (dict "resources" (dict "limits" (dict "nvidia.com/gpu" .gpus))) }}
{{- $taint := dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule" }}
{{- $_ := set . "tolerations" (append .tolerations $taint) }}
{{- end }}
{{- $parallel := gt (int .gpus) 1 }}
{{- if $parallel }}{{ $args = append $args (print "--tensor-parallel=" .gpus) }}{{ end }}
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
      {{- include "latentgate.ownPod" (list $ .) | nindent 6 }}
        - name: cache
          {{- if .cacheClaim }}
          persistentVolumeClaim: {claimName: {{ quote .cacheClaim }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- if $parallel }}
        - name: shared-memory # a container's own 64 MB are too little for NCCL
          emptyDir: {medium: Memory, sizeLimit: {{ quote .sharedMemory }}}
        {{- end }}
      terminationGracePeriodSeconds: 30 # on SIGTERM it hands its jobs to the others at once
      containers:
        - name: worker
          args: {{ concat $args .args | toJson }}
          {{- $env := include "latentgate.workerEnv" (list $ (.resources | default dict)) }}
          {{- include "latentgate.container" (list $ $target . $env) | nindent 10 }}
            - {name: cache, mountPath: /cache}
            {{- if $parallel }}
            - {name: shared-memory, mountPath: /dev/shm}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 9090}
          startupProbe:
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add .startupSeconds 4) 5 }}
          resources: {{ include "latentgate.resources" (list (last $this) .) }}
---
{{ include "latentgate.budget" $this }}
{{- if $.Values.keda.enabled }}
---
{{ include "latentgate.scaler" (list $this .) }}
{{- end }}
{{- end }}
{{- end }}
