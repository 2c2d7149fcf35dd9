{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "quantd.name" . }}
  labels: {{- include "quantd.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "quantd.selector" . | nindent 6 }}
  # quantd opens no connection of its own.
  policyTypes: [Ingress, Egress]
  # A rule with no peers would admit everyone, so an empty list gives no rule.
  ingress:
    {{- with .Values.networkPolicy.clients }}
    - ports: [{port: grpc}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- with .Values.networkPolicy.scrapers }}
    - ports: [{port: metrics}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
