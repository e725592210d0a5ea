# The directory. It keeps nothing: after a restart the sidecars fill it again.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvring-meta
spec:
  replicas: 1
  strategy:
    type: Recreate # two at once would each know half of the hosts
  selector:
    matchLabels:
      app.kubernetes.io/name: kvring-meta
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kvring-meta
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7103"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        fsGroup: 10001 # for the secret
      containers:
        - name: kvring-meta
          image: kvring:0.2.0
          command: [kvring-meta]
          env:
            - {name: KVRING_LISTEN, value: ":7100"}
            - {name: KVRING_SECRET_FILE, value: /etc/kvring/secret}
            - {name: KVRING_MAX_ENTRIES, value: "30000000"}
            - {name: KVRING_HTTP, value: ":7103"}
            - {name: KVRING_LOG_FORMAT, value: json}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          ports:
            - {name: directory, containerPort: 7100}
            - {name: http, containerPort: 7103}
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: secret, mountPath: /etc/kvring, readOnly: true}
      volumes:
        - name: secret
          secret: {secretName: kvring, defaultMode: 288} # 0440
---
apiVersion: v1
kind: Service
metadata:
  name: kvring-meta
spec:
  selector:
    app.kubernetes.io/name: kvring-meta
  ports:
    - {name: directory, port: 7100, targetPort: directory}
