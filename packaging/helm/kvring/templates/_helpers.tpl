{{/* Short enough for a Service's name with a suffix. */}}
{{- define "kvring.name" -}}
{{- $name := contains "kvring" .Release.Name | ternary .Release.Name (print .Release.Name "-kvring") -}}
{{- $name | replace "." "-" | trunc 53 | trimSuffix "-" -}}
{{- end -}}

{{/* These two take the root and the program: kvring or kvring-meta. */}}
{{- define "kvring.selector" -}}
app.kubernetes.io/name: {{ last . }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- end -}}

{{- define "kvring.labels" -}}
{{ include "kvring.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{- define "kvring.image" -}}
image: {{ print .Values.image.repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{/* Of a size that the schema has passed. An empty one is 0. */}}
{{- define "kvring.bytes" -}}
{{- $scales := dict "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 "M" 1e6 "G" 1e9 "T" 1e12 "" 0 -}}
{{- $size := . | default "0" -}}
{{- mulf (regexFind "^[0-9.]+" $size) (get $scales (regexFind "[MGT]i?" $size)) | int64 -}}
{{- end -}}

{{/* Takes a map of options, and leaves out the empty ones. `ipcctl doctor` sees variables too. */}}
{{- define "kvring.options" -}}
{{- range $option, $value := . }}
{{- $text := kindIs "string" $value | ternary $value (toJson $value) }}
{{- if $text }}
- {name: KVRING_{{ $option | upper | replace "-" "_" }}, value: {{ quote $text }}}
{{- end }}
{{- end }}
{{- end -}}

{{/* ---- What the sidecar and kvring-meta have in common ---- */}}

{{- define "kvring.scrapeAnnotations" -}}
{{- if not (first .).Values.monitoring.podMonitor.enabled -}}
prometheus.io/scrape: "true"
prometheus.io/port: {{ last . | quote }}
{{- end -}}
{{- end -}}

{{/* Takes the root, and `sidecar` or `directory.meta`. */}}
{{- define "kvring.pod" -}}
enableServiceLinks: false
securityContext:
  fsGroup: 10001 # for the secrets
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $field, $value := pick (last .) "tolerations" "affinity" "priorityClassName" }}
{{- if $value }}
{{ toYaml (dict $field $value) }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "kvring.probes" -}}
livenessProbe:
  httpGet: {path: /healthz, port: http}
  timeoutSeconds: 5
readinessProbe:
  httpGet: {path: /readyz, port: http}
  timeoutSeconds: 5
  periodSeconds: 2
{{- end -}}

{{- define "kvring.unprivileged" -}}
runAsNonRoot: true
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
{{- end -}}

{{- define "kvring.tlsSecret" -}}
{{- .Values.tls.issuerRef | empty | ternary .Values.tls.existingSecret (print (include "kvring.name" .) "-tls") -}}
{{- end -}}

{{- define "kvring.tlsName" -}}
{{- if .Values.tls.name -}}
{{ .Values.tls.name }}
{{- else if .Values.tls.issuerRef -}}
{{ include "kvring.name" . }}.{{ .Release.Namespace }}.svc
{{- end -}}
{{- end -}}

{{- define "kvring.credentialOptions" -}}
encryption: {{ quote .Values.peers.encryption }}
secret-file: /etc/kvring/secret
{{- if include "kvring.tlsSecret" . }}
tls-cert: /etc/kvring/tls.crt
tls-key: /etc/kvring/tls.key
tls-ca: /etc/kvring/ca.crt
tls-name: {{ include "kvring.tlsName" . | quote }}
{{- end }}
{{- end -}}

{{/* Sources of the projected volume /etc/kvring. The kubelet renews such files in a running pod. */}}
{{- define "kvring.credentialSources" -}}
- secret:
    {{- if .Values.secret.existingSecret }}
    name: {{ quote .Values.secret.existingSecret }}
    items: [{key: {{ quote .Values.secret.key }}, path: secret}]
    {{- else }}
    name: {{ include "kvring.name" . }}-generated
    items: [{key: secret, path: secret}]
    {{- end }}
{{- with include "kvring.tlsSecret" . }}
- secret:
    name: {{ quote . }}
    items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}, {key: ca.crt, path: ca.crt}]
{{- end }}
{{- end -}}

{{/* Not empty if the drain looks at the node's taints. */}}
{{- define "kvring.readsNode" -}}
{{- if and .Values.drain.enabled .Values.drain.retireTaints (ne .Values.directory.type "none") }}yes{{ end -}}
{{- end -}}
