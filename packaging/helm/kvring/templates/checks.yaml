{{- /* Refuses values that pass the schema one by one, and do not fit together. It makes no object. */}}
{{- $type := .Values.directory.type }}
{{- $valkey := .Values.directory.valkey }}
{{- $tls := .Values.tls }}

{{- /* ---- Sizes and folders ---- */}}
{{- if and .Values.ssd.folders (not .Values.ssd.size) }}
{{- fail "ssd.folders needs ssd.size, such as 500Gi" }}
{{- else if and .Values.ssd.size (not .Values.ssd.folders) }}
{{- fail "ssd.size needs ssd.folders, such as [/mnt/nvme0/kvring]" }}
{{- end }}
{{- $ram := 0 }}
{{- $ssd := 0 }}
{{- range $name, $tenant := .Values.tenants }}
{{- if and (eq $name "default") $tenant.ram }}
{{- fail "tenants.default takes no ram: it has what the other tenants leave of pool.size" }}
{{- else if and $tenant.ssd (not $.Values.ssd.size) }}
{{- fail (printf "tenants.%s.ssd needs ssd.folders and ssd.size" $name) }}
{{- end }}
{{- $ram = add $ram (include "kvring.bytes" $tenant.ram) }}
{{- $ssd = add $ssd (include "kvring.bytes" $tenant.ssd) }}
{{- end }}
{{- if ge (int64 $ram) (include "kvring.bytes" .Values.pool.size | int64) }}
{{- fail (printf "the tenants' ram must leave some of pool.size %s for the default tenant" .Values.pool.size) }}
{{- else if and $ssd (ge (int64 $ssd) (include "kvring.bytes" .Values.ssd.size | int64)) }}
{{- fail (printf "the tenants' ssd must leave some of ssd.size %s for the rest" .Values.ssd.size) }}
{{- end }}
{{- $sharedKeeps := 0 }}
{{- range $name, $tenant := .Values.tenants }}
{{- $keep := include "kvring.bytes" $tenant.keep | int64 }}
{{- if not $tenant.ram }}
{{- $sharedKeeps = add $sharedKeeps $keep }}
{{- else if gt (mul 2 $keep) (include "kvring.bytes" $tenant.ram | int64) }}
{{- fail (printf "tenants.%s.keep may be half of its ram at most" $name) }}
{{- end }}
{{- end }}
{{- if gt (add $ram (mul 2 $sharedKeeps)) (include "kvring.bytes" .Values.pool.size | int64) }}
{{- fail "the tenants without ram may together keep half of what the others leave of pool.size" }}
{{- end }}
{{- if gt (len (omit .Values.tenants "default")) 31 }}
{{- fail "there can be 32 tenants, with the default one" }}
{{- end }}
{{- $socket := clean .Values.hostFolders.socket }}
{{- range concat (values (omit .Values.hostFolders "socket")) .Values.ssd.folders }}
{{- if hasPrefix (print $socket "/") (print (clean .) "/") }}
{{- fail (printf "%s lies in hostFolders.socket, which engines mount; choose a folder outside it" .) }}
{{- end }}
{{- end }}

{{- /* ---- The directory and the peers ---- */}}
{{- if ne $type "valkey" }}
{{- if or $valkey.url $valkey.passwordSecret $valkey.caSecret $valkey.clientSecret }}
{{- fail (printf "directory.valkey is set, but directory.type is %s; set that to valkey" $type) }}
{{- end }}
{{- else if not $valkey.url }}
{{- fail "directory.type valkey needs directory.valkey.url, such as rediss://valkey.cache.svc" }}
{{- else if regexMatch "(?i)://[^@]*:[^@]+@|[?&]sentinel_?password=" $valkey.url }}
{{- fail "directory.valkey.url has a password, which the pods' specs would show; use directory.valkey.passwordSecret" }}
{{- else if not (regexMatch "^(rediss|valkeys)" $valkey.url) }}
{{- if or $valkey.caSecret $valkey.clientSecret (eq .Values.peers.encryption "required") }}
{{- fail "directory.valkey.url must begin with rediss or valkeys for caSecret, clientSecret or peers.encryption required" }}
{{- end }}
{{- end }}
{{- if and $tls.existingSecret $tls.issuerRef }}
{{- fail "give tls.existingSecret or tls.issuerRef, not both" }}
{{- else if not (include "kvring.tlsSecret" .) }}
{{- if $tls.name }}
{{- fail "tls.name needs tls.existingSecret or tls.issuerRef" }}
{{- end }}
{{- else if eq $type "none" }}
{{- fail "tls is for traffic between nodes, and with directory.type none there is none" }}
{{- else if eq .Values.peers.encryption "off" }}
{{- fail "tls is set, but peers.encryption is off" }}
{{- end }}
{{- if and (ne $type "none") (eq (int .Values.peers.port) (int .Values.sidecar.httpPort)) }}
{{- fail "peers.port and sidecar.httpPort must differ" }}
{{- end }}

{{- /* ---- The cluster, which `helm template` does not see ---- */}}
{{- if and (eq .Values.gpu.access "runtimeClass") .Values.gpu.runtimeClassName }}
{{- if and (lookup "v1" "Namespace" "" "kube-system") (not (lookup "node.k8s.io/v1" "RuntimeClass" "" .Values.gpu.runtimeClassName)) }}
{{- fail (printf "this cluster has no RuntimeClass %s; set gpu.access to nri for NVIDIA's NRI plugin, or gpu.runtimeClassName to \"\" where NVIDIA's runtime is the default" .Values.gpu.runtimeClassName) }}
{{- end }}
{{- end }}
