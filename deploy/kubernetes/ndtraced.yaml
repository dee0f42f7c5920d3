# A daemon on every node. It needs the secret ndtrace-certificates and your image; see docs/launchers.md.
apiVersion: v1
kind: Namespace
metadata:
  name: ndtrace
  labels:
    pod-security.kubernetes.io/enforce: privileged  # For hostPID and hostPath.
---
# Its name resolves to every daemon.
apiVersion: v1
kind: Service
metadata:
  name: peers
  namespace: ndtrace
spec:
  clusterIP: None
  # A daemon that is in trouble is then named as failed, and not passed over.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: ndtraced
  ports:
    - {name: peer, port: 7437, protocol: TCP}
    - {name: clock, port: 7437, protocol: UDP}
    - {name: metrics, port: 9437, protocol: TCP}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ndtraced
  namespace: ndtrace
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: ndtraced
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ndtraced
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9437"
    spec:
      # To tell a dead rank from a silent one, and a launcher from its workers.
      hostPID: true
      automountServiceAccountToken: false
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: ndtraced
          image: ndtrace:0.1.0
          args:
            - --host-name=$(NODE_NAME)
            - --peer-listen=$(POD_IP)
            - --metrics-listen=$(POD_IP)
            - --peers=peers.ndtrace.svc
            - --certificates=/etc/ndtrace/certificates
            - --sysfs=/host/sys
            - --peer-admins  # Whoever may exec into one of these pods sees every job.
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # NVIDIA's container runtime then adds NVML and the devices, without taking a GPU from the jobs.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          ports:
            - {name: peer, containerPort: 7437, protocol: TCP}
            - {name: clock, containerPort: 7437, protocol: UDP}
            - {name: metrics, containerPort: 9437, protocol: TCP}
          startupProbe:
            exec: {command: [ndtrace-cli, jobs]}
            periodSeconds: 2
            timeoutSeconds: 15
            failureThreshold: 60
          livenessProbe:
            exec: {command: [ndtrace-cli, jobs]}
            periodSeconds: 20
            timeoutSeconds: 15
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {cpu: "4", memory: 8Gi}
          securityContext:
            runAsUser: 0  # The kubelet makes the hostPath folders root's. It has none of root's capabilities.
            capabilities: {drop: [ALL]}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: runtime, mountPath: /run/ndtrace}
            - {name: state, mountPath: /var/lib/ndtrace}
            - {name: certificates, mountPath: /etc/ndtrace/certificates, readOnly: true}
            - {name: captures, mountPath: /tmp}
            - {name: sysfs, mountPath: /host/sys, readOnly: true}
      volumes:
        - name: runtime
          hostPath: {path: /run/ndtrace, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/ndtrace, type: DirectoryOrCreate}
        - name: certificates
          secret: {secretName: ndtrace-certificates, defaultMode: 0400}
        - name: captures
          emptyDir: {}
        # A pod's own shows only its own network interfaces.
        - name: sysfs
          hostPath: {path: /sys, type: Directory}
---
# Metrics show every job's name and pace, so only the namespace `monitoring` may read them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ndtraced
  namespace: ndtrace
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: ndtraced
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: ndtraced
      ports:
        - {port: 7437, protocol: TCP}
        - {port: 7437, protocol: UDP}
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - {port: 9437, protocol: TCP}
