# quantd beside one application, on a Unix socket with shared memory. Kubernetes 1.29 or later starts
# it before the application and stops it afterwards.
apiVersion: v1
kind: Pod
metadata:
  name: quantd-sidecar
spec:
  automountServiceAccountToken: false
  restartPolicy: Never
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    # The sockets are open to this group.
    fsGroup: 65532
    seccompProfile: {type: RuntimeDefault}
  initContainers:
    - name: quantd
      image: quantd:0.1.0
      restartPolicy: Always
      args:
        - --listen=
        - --unix_socket=/run/quantd/quantd.sock
        - --shared_memory_mib=4096
        - --backend=cuda
        - --log_format=json
      startupProbe:
        httpGet: {path: /readyz, port: 9464}
        periodSeconds: 2
        failureThreshold: 300
      livenessProbe:
        httpGet: {path: /livez, port: 9464}
        timeoutSeconds: 5
      resources:
        # Shared pages count against whichever container touches them first, which is often this.
        limits: {nvidia.com/gpu: 1, memory: 9Gi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: sockets, mountPath: /run/quantd}
  containers:
    # Yours goes here.
    - name: application
      image: quantd:0.1.0
      command: [quantctl, --server, "unix:/run/quantd/quantd.sock", bench]
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: sockets, mountPath: /run/quantd}
  volumes:
    - name: sockets
      emptyDir: {medium: Memory, sizeLimit: 1Mi}
