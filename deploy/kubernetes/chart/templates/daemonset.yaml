apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ndtraced
  namespace: {{ .Release.Namespace | quote }}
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
      {{- range $field := list "imagePullSecrets" "nodeSelector" "priorityClassName" "runtimeClassName" "tolerations" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: ndtraced
          image: {{ toJson .Values.image }}
          args:
            - --host-name=$(NODE_NAME)
            - --peer-listen=$(POD_IP)
            - --metrics-listen=$(POD_IP)
            - --peers=peers.{{ .Release.Namespace }}.svc
            - --certificates=/etc/ndtrace/certificates
            - --sysfs=/host/sys
            {{- if .Values.peerAdmins }}
            - --peer-admins
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ toJson . }}
            {{- end }}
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
          resources: {{ toJson .Values.resources }}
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
          secret: {secretName: {{ toJson .Values.certificatesSecret }}, defaultMode: 0400}
        - name: captures
          emptyDir: {}
        # A pod's own shows only its own network interfaces.
        - name: sysfs
          hostPath: {path: /sys, type: Directory}
