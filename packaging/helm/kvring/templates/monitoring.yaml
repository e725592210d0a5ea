{{- $name := include "kvring.name" . }}
{{- $labels := include "kvring.labels" (list . "kvring") | fromYaml }}
{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- merge (dict) $labels .labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/instance: {{ quote $.Release.Name }}
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [kvring, kvring-meta]}
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - port: http
      interval: {{ .interval }}
      relabelings:
        # The alerts and the dashboard go by instance, and a pod's address changes with each upgrade.
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
{{- end }}
{{- end }}
{{- with .Values.monitoring.rules }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- merge (dict) $labels .labels | toYaml | nindent 4 }}
spec: {{- $.Files.Get "files/monitoring/alerts.yaml" | required "files/monitoring must lead to packaging/monitoring; copy the chart with `helm package`" | nindent 2 }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- merge (dict) $labels .labels | toYaml | nindent 4 }}
data:
  kvring.json: | {{- $.Files.Get "files/monitoring/dashboard.json" | required "files/monitoring must lead to packaging/monitoring; copy the chart with `helm package`" | nindent 4 }}
{{- end }}
{{- end }}
