# Its name resolves to every daemon.
apiVersion: v1
kind: Service
metadata:
  name: peers
  namespace: {{ .Release.Namespace | quote }}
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
