{{- $name := include "kvring.name" . }}
{{- $made := lookup "v1" "Secret" .Release.Namespace (print $name "-generated") }}
{{- /* Once made, it stays in the release even while unused, so that all revisions have the same one. */}}
{{- if or $made (and (ne .Values.directory.type "none") (not .Values.secret.existingSecret)) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-generated
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "kvring.labels" (list . "kvring") | nindent 4 }}
# `helm template` cannot see the earlier secret. Its new one is refused, and does not split the cluster.
immutable: true
data:
  secret: {{ dig "data" "secret" (randBytes 32 | b64enc) $made }}
{{- end }}
{{- with .Values.tls.issuerRef }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $name }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- include "kvring.labels" (list $ "kvring") | nindent 4 }}
spec:
  secretName: {{ include "kvring.tlsSecret" $ }}
  issuerRef: {{- toYaml . | nindent 4 }}
  dnsNames: [{{ include "kvring.tlsName" $ | quote }}]
  usages: [digital signature, server auth, client auth]
  privateKey: {algorithm: ECDSA}
{{- end }}
