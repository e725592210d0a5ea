# One sidecar on each GPU node. docs/kubernetes.md has the secret and the seccomp profile to set up.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kvring
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kvring
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kvring
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7102"
    spec:
      # It asks for no nvidia.com/gpu: this runtime and the image's NVIDIA_VISIBLE_DEVICES show it all.
      runtimeClassName: nvidia
      hostPID: true # CUDA IPC fails between two processes with the same PID number
      nodeSelector:
        nvidia.com/gpu.present: "true"
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        fsGroup: 10001 # for the secret
      initContainers:
        # A folder that the kubelet makes is root's.
        - name: prepare
          image: kvring:0.2.0
          command: [chown, "10001:10001", /run/kvring, /pool, /var/lib/kvring]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: [CHOWN]
          volumeMounts:
            - {name: socket, mountPath: /run/kvring}
            - {name: pool, mountPath: /pool}
            - {name: ssd, mountPath: /var/lib/kvring}
      # A stop writes what only RAM holds to the SSD.
      terminationGracePeriodSeconds: 600
      containers:
        - name: kvringd
          image: kvring:0.2.0
          env:
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - {name: KVRING_POOL_SIZE, value: 30Gi}
            - {name: KVRING_POOL_FILE, value: /pool/kvring.pool}
            - {name: KVRING_SSD_DIR, value: /var/lib/kvring}
            - {name: KVRING_ERASURE_LOG, value: /var/lib/kvring/erasures}
            - {name: KVRING_SSD_SIZE, value: 200Gi}
            - {name: KVRING_META, value: "kvring://kvring-meta:7100"}
            - {name: KVRING_LISTEN, value: "[$(POD_IP)]:7101"}
            - {name: KVRING_SECRET_FILE, value: /etc/kvring/secret}
            - {name: KVRING_HTTP, value: ":7102"}
            - {name: KVRING_LOG_FORMAT, value: json}
          ports:
            - {name: peers, containerPort: 7101}
            - {name: http, containerPort: 7102}
          resources:
            requests: {cpu: "2", memory: 34Gi}
            limits: {memory: 34Gi} # the pool, its bookkeeping, and a context for each GPU
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
            periodSeconds: 5
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [SYS_NICE] # lets the seccomp profile allow NUMA placement
            # For io_uring: {type: Localhost, localhostProfile: kvring.json}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: socket, mountPath: /run/kvring}
            - {name: admin, mountPath: /run/kvring-admin}
            - {name: pool, mountPath: /pool}
            - {name: ssd, mountPath: /var/lib/kvring}
            - {name: secret, mountPath: /etc/kvring, readOnly: true}
      volumes:
        - name: socket
          hostPath: {path: /run/kvring, type: DirectoryOrCreate}
        - name: admin
          emptyDir: {}
        - name: pool # the node's memory, so that it outlives the container and the pod
          hostPath: {path: /dev/shm/kvring, type: DirectoryOrCreate}
        - name: ssd
          hostPath: {path: /var/lib/kvring, type: DirectoryOrCreate}
        - name: secret
          secret: {secretName: kvring, defaultMode: 288} # 0440
