{{- if .Values.auth.tokens }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "quantd.tokenSecret" . }}
  labels: {{- include "quantd.labels" . | nindent 4 }}
data:
  tokens: {{ join "\n" .Values.auth.tokens | b64enc }}
{{- end }}
