{{- $gpu := eq .Values.backend "cuda" }}
{{- $memory := .Values.memory }}
{{- $host := add $memory.pool $memory.buffers $memory.reorder $memory.overhead (ternary 0 $memory.cpuDevice $gpu) }}
{{- $secrets := include "quantd.secrets" . | fromYaml }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "quantd.name" . }}
  labels: {{- include "quantd.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    # A cluster may have no spare GPU for the new pod until an old one goes.
    rollingUpdate: {maxSurge: 1, maxUnavailable: {{ ternary 1 0 $gpu }}}
  selector:
    matchLabels: {{- include "quantd.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "quantd.labels" . | nindent 8 }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.shutdownDelaySeconds .Values.drainTimeoutSeconds 10 }}
      imagePullSecrets: {{- toYaml .Values.image.pullSecrets | nindent 8 }}
      {{- if and $gpu .Values.gpu.runtimeClassName }}
      runtimeClassName: {{ .Values.gpu.runtimeClassName }}
      {{- end }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      affinity: {{- toYaml .Values.affinity | nindent 8 }}
      {{- with concat .Values.tolerations (ternary .Values.gpu.tolerations list $gpu) }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "quantd.selector" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: quantd
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default (printf "%s%s" .Chart.AppVersion (ternary "" "-cpu" $gpu)) }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - "--listen={{ .Values.listenHost }}:{{ .Values.ports.grpc }}"
            - "--metrics_listen={{ .Values.listenHost }}:{{ .Values.ports.metrics }}"
            - --backend={{ .Values.backend }}
            - --cpu_threads={{ .Values.cpu }}
            - --pool_mib={{ int $memory.pool }}
            - --buffer_mib={{ int $memory.buffers }}
            - --reorder_mib={{ int $memory.reorder }}
            - --device_memory_mib={{ int (ternary $memory.gpuDevice $memory.cpuDevice $gpu) }}
            - --weights_mib={{ int $memory.weights }}
            - --max_connection_age={{ .Values.maxConnectionAge }}
            - --shutdown_delay={{ .Values.shutdownDelaySeconds }}s
            - --drain_timeout={{ .Values.drainTimeoutSeconds }}s
            - --log_format=json
            - --log_level={{ .Values.logLevel }}
            {{- if hasKey $secrets "tls" }}
            - --tls_cert=/etc/quantd/tls/tls.crt
            - --tls_key=/etc/quantd/tls/tls.key
            {{- end }}
            {{- if hasKey $secrets "client-ca" }}
            - --tls_client_ca=/etc/quantd/client-ca/ca.crt
            {{- end }}
            {{- if hasKey $secrets "auth" }}
            - --token_file=/etc/quantd/auth/tokens
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: {{ .Values.ports.grpc }}}
            - {name: metrics, containerPort: {{ .Values.ports.metrics }}}
          # Over HTTP, since the kubelet's gRPC probes cannot do TLS.
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            # A GPU that has no machine code in the image compiles every kernel first.
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          resources:
            requests:
              cpu: {{ .Values.cpu }}
              memory: {{ $host }}Mi
              {{- if $gpu }}
              {{ .Values.gpu.resource }}: {{ .Values.gpu.count }}
              {{- end }}
            limits:
              memory: {{ $host }}Mi
              {{- if $gpu }}
              {{ .Values.gpu.resource }}: {{ .Values.gpu.count }}
              {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      {{- with $secrets }}
          # Whole directories, since the kubelet never updates a subPath.
          volumeMounts:
            {{- range $volume, $_ := . }}
            - {name: {{ $volume }}, mountPath: /etc/quantd/{{ $volume }}, readOnly: true}
            {{- end }}
      volumes:
        {{- range $volume, $secret := . }}
        - name: {{ $volume }}
          secret: {secretName: {{ quote $secret }}, defaultMode: 0440}
        {{- end }}
      {{- end }}
