{{- $gpu := .Values.gpu }}
{{- $sidecar := .Values.sidecar }}
{{- $shares := ne .Values.directory.type "none" }}
{{- $readsNode := include "kvring.readsNode" . }}
{{- $folders := include "kvring.folders" . | fromYamlArray }}
{{- $annotations := include "kvring.scrapeAnnotations" (list . $sidecar.httpPort) | fromYaml }}
{{- $nodeSelector := deepCopy $sidecar.nodeSelector }}
{{- if eq $gpu.access "nri" }}
{{- $_ := set $annotations "nvidia.cdi.k8s.io/container.kvringd" $gpu.cdiDevices }}
{{- end }}
{{- if $readsNode }}
{{- /* Otherwise the autoscaler removes an empty node without stopping this pod first. */}}
{{- $_ := set $annotations "cluster-autoscaler.kubernetes.io/enable-ds-eviction" "true" }}
{{- end }}
{{- if and (ne $gpu.access "none") $gpu.nodeLabel }}
{{- $_ := set $nodeSelector $gpu.nodeLabel "true" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "kvring.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "kvring.labels" (list . "kvring") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "kvring.selector" (list . "kvring") | nindent 6 }}
  minReadySeconds: {{ $sidecar.minReadySeconds }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0 # the old pod holds the sockets and the pool file
      maxUnavailable: {{ $sidecar.maxUnavailable }}
  template:
    metadata:
      labels: {{- merge (include "kvring.labels" (list . "kvring") | fromYaml) $sidecar.podLabels | toYaml | nindent 8 }}
      annotations: {{- mergeOverwrite $annotations $sidecar.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "kvring.pod" (list . $sidecar) | nindent 6 }}
      nodeSelector: {{- toYaml $nodeSelector | nindent 8 }}
      {{- if and (eq $gpu.access "runtimeClass") $gpu.runtimeClassName }}
      runtimeClassName: {{ quote $gpu.runtimeClassName }}
      {{- end }}
      {{- if ne $gpu.access "none" }}
      hostPID: true # CUDA IPC fails between two processes with the same PID number
      {{- end }}
      {{- if .Values.peers.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      serviceAccountName: {{ include "kvring.name" . }}
      automountServiceAccountToken: {{ not (empty $readsNode) }}
      terminationGracePeriodSeconds: {{ int .Values.drain.gracePeriodSeconds }}
      initContainers:
        # A folder that the kubelet makes is root's.
        - name: prepare
          {{- include "kvring.image" . | nindent 10 }}
          command:
            - chown
            - "10001:10001"
            {{- range $folders }}
            - {{ quote .path }}
            {{- end }}
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 64Mi}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            {{- range $folders }}
            - {name: {{ .name }}, mountPath: {{ quote .path }}}
            {{- end }}
      containers:
        - name: kvringd
          {{- include "kvring.image" . | nindent 10 }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - name: NVIDIA_VISIBLE_DEVICES
              value: {{ eq $gpu.access "runtimeClass" | ternary $gpu.visibleDevices "void" | quote }}
            {{- with .Values.drain.limit }}
            - {name: DRAIN_LIMIT, value: {{ . }}}
            {{- end }}
            {{- include "kvring.options" (include "kvring.sidecarOptions" . | fromYaml) | indent 12 }}
            {{- include "kvring.options" .Values.settings | indent 12 }}
          ports:
            - {name: http, containerPort: {{ $sidecar.httpPort }}, protocol: TCP}
            {{- if $shares }}
            - {name: peers, containerPort: {{ .Values.peers.port }}, hostPort: {{ .Values.peers.port }}, protocol: TCP}
            {{- end }}
          resources: {{- include "kvring.sidecarResources" . | nindent 12 }}
          {{- include "kvring.probes" . | nindent 10 }}
          {{- if and .Values.drain.enabled (or $readsNode .Values.ssd.folders) }}
          lifecycle:
            preStop:
              exec:
                command:
                  - sh
                  - -c
                  - | {{- .Files.Get "files/drain.sh" | trim | nindent 20 }}
                  - drain
                  {{- if $readsNode }}
                  {{- toYaml .Values.drain.retireTaints | nindent 18 }}
                  {{- end }}
          {{- end }}
          securityContext:
            {{- include "kvring.unprivileged" . | nindent 12 }}
            # SYS_NICE lets the seccomp profile allow NUMA placement.
            capabilities: {drop: [ALL], add: [SYS_NICE]}
            {{- with $sidecar.seccompProfile }}
            seccompProfile: {type: Localhost, localhostProfile: {{ quote . }}}
            {{- else }}
            seccompProfile: {type: RuntimeDefault}
            {{- end }}
          volumeMounts:
            - {name: admin, mountPath: /run/kvring-admin}
            {{- range $folders }}
            - {name: {{ .name }}, mountPath: {{ quote .path }}}
            {{- end }}
            {{- if $shares }}
            - {name: credentials, mountPath: /etc/kvring, readOnly: true}
            {{- end }}
            {{- with $sidecar.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: admin
          emptyDir: {}
        {{- range $folders }}
        - name: {{ .name }}
          hostPath: {path: {{ quote .host }}, type: DirectoryOrCreate}
        {{- end }}
        {{- if $shares }}
        - name: credentials
          projected:
            defaultMode: 288 # 0440
            sources:
              {{- include "kvring.credentialSources" . | nindent 14 }}
              {{- include "kvring.valkeySources" .Values.directory.valkey | indent 14 }}
        {{- end }}
        {{- with $sidecar.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
