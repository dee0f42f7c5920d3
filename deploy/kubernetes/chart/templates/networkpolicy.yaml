{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ndtraced
  namespace: {{ .Release.Namespace | quote }}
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
              kubernetes.io/metadata.name: {{ toJson .Values.networkPolicy.metricsNamespace }}
      ports:
        - {port: 9437, protocol: TCP}
{{- end }}
