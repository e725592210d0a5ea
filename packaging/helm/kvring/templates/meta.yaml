{{- if eq .Values.directory.type "kvring-meta" }}
{{- $meta := .Values.directory.meta }}
{{- $options := include "kvring.credentialOptions" . | fromYaml }}
{{- $options = merge $options (dict "listen" ":7100" "http" ":7103" "max-entries" (int $meta.maxEntries)) }}
{{- $options = merge $options (pick .Values.settings "log-format" "log-level") }}
{{- $annotations := include "kvring.scrapeAnnotations" (list . 7103) | fromYaml }}
# It stores nothing: after a restart the sidecars fill it again.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "kvring.name" . }}-meta
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "kvring.labels" (list . "kvring-meta") | nindent 4 }}
spec:
  replicas: 1
  strategy:
    type: Recreate # two at once would each know half of the hosts
  selector:
    matchLabels: {{- include "kvring.selector" (list . "kvring-meta") | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "kvring.labels" (list . "kvring-meta") | fromYaml) $meta.podLabels | toYaml | nindent 8 }}
      annotations: {{- mergeOverwrite $annotations $meta.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "kvring.pod" (list . $meta) | nindent 6 }}
      nodeSelector: {{- toYaml $meta.nodeSelector | nindent 8 }}
      automountServiceAccountToken: false
      containers:
        - name: kvring-meta
          {{- include "kvring.image" . | nindent 10 }}
          command: [kvring-meta]
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            {{- include "kvring.options" $options | indent 12 }}
          ports:
            - {name: directory, containerPort: 7100, protocol: TCP}
            - {name: http, containerPort: 7103, protocol: TCP}
          resources: {{- toYaml $meta.resources | nindent 12 }}
          {{- include "kvring.probes" . | nindent 10 }}
          securityContext:
            {{- include "kvring.unprivileged" . | nindent 12 }}
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: credentials, mountPath: /etc/kvring, readOnly: true}
      volumes:
        - name: credentials
          projected:
            defaultMode: 288 # 0440
            sources: {{- include "kvring.credentialSources" . | nindent 14 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kvring.name" . }}-meta
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "kvring.labels" (list . "kvring-meta") | nindent 4 }}
spec:
  selector: {{- include "kvring.selector" (list . "kvring-meta") | nindent 4 }}
  ports:
    - {name: directory, port: 7100, targetPort: directory, protocol: TCP}
{{- end }}
