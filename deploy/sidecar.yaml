# quantd beside one application, on a Unix socket, sharing the host's memory and the GPU's. Kubernetes
# starts it before the application and stops it afterwards.
#
# A claim gives both containers one GPU. It needs Kubernetes 1.34 and NVIDIA's DRA driver. For an
# application that has no GPU, 1.29 will do: drop the template and the lines marked GPU, and add
# nvidia.com/gpu: 1 to quantd's limits.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: quantd-sidecar
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: gpu.nvidia.com}
---
apiVersion: v1
kind: Pod
metadata:
  name: quantd-sidecar
spec:
  automountServiceAccountToken: false
  restartPolicy: Never
  resourceClaims: [{name: gpu, resourceClaimTemplateName: quantd-sidecar}]  # GPU
  shareProcessNamespace: true  # GPU: CUDA's handles name their process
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
        - --share_device_memory  # GPU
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
        limits: {memory: 9Gi}
        claims: [{name: gpu}]  # GPU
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
      resources: {claims: [{name: gpu}]}  # GPU
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: sockets, mountPath: /run/quantd}
  volumes:
    - name: sockets
      emptyDir: {medium: Memory, sizeLimit: 1Mi}
