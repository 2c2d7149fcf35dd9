apiVersion: v1
kind: Service
metadata:
  name: {{ include "quantd.name" . }}
  labels: {{- include "quantd.labels" . | nindent 4 }}
spec:
  selector: {{- include "quantd.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .Values.ports.grpc }}, targetPort: grpc}
---
# Its name resolves to every ready pod, so a client can stripe over them all.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "quantd.name" . }}-headless
  labels: {{- include "quantd.labels" . | nindent 4 }}
    app.kubernetes.io/component: headless
spec:
  clusterIP: None
  selector: {{- include "quantd.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .Values.ports.grpc }}, targetPort: grpc}
    - {name: metrics, port: {{ .Values.ports.metrics }}, targetPort: metrics}
