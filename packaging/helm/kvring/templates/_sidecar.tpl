{{/* The host's folders that the sidecar mounts: a list of name, host and path. */}}
{{- define "kvring.folders" -}}
{{- $host := .Values.hostFolders -}}
- {name: socket, host: {{ quote $host.socket }}, path: /run/kvring}
- {name: pool, host: {{ quote $host.pool }}, path: /pool}
- {name: state, host: {{ quote $host.state }}, path: /var/lib/kvring}
{{- range $index, $folder := .Values.ssd.folders }}
- {name: ssd-{{ $index }}, host: {{ quote $folder }}, path: {{ print "/ssd" (clean $folder) | quote }}}
{{- end }}
{{- range $name, $_ := omit .Values.tenants "default" }}
- {name: tenant-{{ $name }}, host: {{ print (clean $host.tenants) "/" $name | quote }}, path: /run/kvring-tenants/{{ $name }}}
{{- end }}
{{- end -}}

{{/* Takes the tenants and one of their limits, and gives NAME=VALUE,... */}}
{{- define "kvring.tenantLimits" -}}
{{- $pairs := list -}}
{{- range $name, $tenant := first . -}}
{{- with get $tenant (last $) }}{{ $pairs = append $pairs (print $name "=" .) }}{{ end -}}
{{- end -}}
{{- join "," $pairs | quote -}}
{{- end -}}

{{/* The options of kvringd that follow from the values. The schema keeps them out of `settings`. */}}
{{- define "kvring.sidecarOptions" -}}
{{- $rings := list -}}
{{- range .Values.ssd.folders }}{{ $rings = append $rings (print "/ssd" (clean .)) }}{{ end -}}
{{- $sockets := list -}}
{{- range $name, $tenant := omit .Values.tenants "default" -}}
{{- $socket := printf "%s=/run/kvring-tenants/%s/kvring.sock" $name $name -}}
{{- $sockets = append $sockets (list $socket $tenant.ram | compact | join ":") -}}
{{- end -}}
http: ":{{ .Values.sidecar.httpPort }}"
pool-size: {{ .Values.pool.size }}
pool-file: /pool/kvring.pool
erasure-log: /var/lib/kvring/erasures
ssd-dir: {{ join "," $rings | quote }}
ssd-size: {{ quote .Values.ssd.size }}
tenant: {{ join "," $sockets | quote }}
tenant-ssd: {{ include "kvring.tenantLimits" (list .Values.tenants "ssd") }}
tenant-ttl: {{ include "kvring.tenantLimits" (list .Values.tenants "ttl") }}
tenant-keep: {{ include "kvring.tenantLimits" (list .Values.tenants "keep") }}
{{- if ne .Values.directory.type "none" }}
listen: ":{{ .Values.peers.port }}"
{{- /* The directory remembers a host by its address, and erasures wait for each one that it remembers.
       So the address must outlive the pod. The brackets suit IPv4 too. */}}
advertise: "[$(NODE_IP)]"
{{ include "kvring.credentialOptions" . }}
{{- end }}
{{- if eq .Values.directory.type "kvring-meta" }}
meta: kvring://{{ include "kvring.name" . }}-meta.{{ .Release.Namespace }}.svc:7100
{{- else if eq .Values.directory.type "valkey" }}
{{- with .Values.directory.valkey }}
meta: {{ quote .url }}
{{- if .passwordSecret }}
meta-password-file: /etc/kvring/valkey-password
{{- end }}
{{- if .caSecret }}
meta-tls-ca: /etc/kvring/valkey-ca.crt
{{- end }}
{{- if .clientSecret }}
meta-tls-cert: /etc/kvring/valkey.crt
meta-tls-key: /etc/kvring/valkey.key
{{- end }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "kvring.valkeySources" -}}
{{- if .passwordSecret }}
- secret:
    name: {{ quote .passwordSecret }}
    items: [{key: {{ quote .passwordKey }}, path: valkey-password}]
{{- end }}
{{- with .caSecret }}
- secret:
    name: {{ quote . }}
    items: [{key: ca.crt, path: valkey-ca.crt}]
{{- end }}
{{- with .clientSecret }}
- secret:
    name: {{ quote . }}
    items: [{key: tls.crt, path: valkey.crt}, {key: tls.key, path: valkey.key}]
{{- end }}
{{- end -}}

{{/* The pool is locked in memory, so the request equals the limit. */}}
{{- define "kvring.sidecarResources" -}}
{{- $bytes := add (include "kvring.bytes" .Values.pool.size) (include "kvring.bytes" .Values.pool.overhead) -}}
{{- $memory := dig "limits" "memory" (printf "%dMi" (div (add $bytes 1048575) 1048576)) .Values.sidecar.resources -}}
{{- $defaults := dict "requests" (dict "memory" $memory) "limits" (dict "memory" $memory) -}}
{{- mergeOverwrite $defaults .Values.sidecar.resources | toYaml -}}
{{- end -}}
