{{- $this := list $ "redis" }}
{{- with .Values.redis }}
{{- if not .external.host }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "latentgate.metadata" $this | nindent 2 }}
spec:
  serviceName: {{ include "latentgate.name" $ }}-redis
  selector:
    matchLabels:
      {{- include "latentgate.labels" $this | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "latentgate.labels" $this | nindent 8 }}
      annotations: # a new API key is no reason to restart Redis
        checksum/password: {{ sha256sum $.Values.secrets.redisPassword | quote }}
    spec:
      {{- include "latentgate.pod" (list $ 999) | nindent 6 }}
      containers:
        - name: redis
          image: {{ quote .image }}
          args:
            - redis-server
            - --requirepass
            - $(REDISCLI_AUTH)
            - --appendonly
            - "yes"
            - --maxmemory
            - {{ quote .maxMemory }}
            - --maxmemory-policy
            - noeviction
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: {{ include "latentgate.secret" $ }}, key: redis-password}
          {{- include "latentgate.confined" $ | nindent 10 }}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            exec: {command: [sh, -c, redis-cli ping | grep -q PONG]}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: {port: redis}
            timeoutSeconds: 5
          resources: {{ include "latentgate.resources" (list "redis" .) }}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .storage }}}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "latentgate.metadata" $this | nindent 2 }}
spec:
  selector:
    {{- include "latentgate.labels" $this | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}
{{- end }}
