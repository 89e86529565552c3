apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: barca
spec:
  rayVersion: 2.61.0 # without it KubeRay passes on no token
  authOptions: {mode: token, secretName: barca-tokens}
  upgradeStrategy: {type: Recreate}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v1 # v2 forces restartPolicy: Never on the head, so a server that crashed would stay down
    idleTimeoutSeconds: 120
    resources:
      requests: {cpu: 500m, memory: 512Mi}
      limits: {cpu: 500m, memory: 512Mi}
    securityContext:
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # no step runs beside the server
    template:
      metadata:
        labels:
          app.kubernetes.io/part-of: barca
          app.kubernetes.io/component: server
      spec:
        restartPolicy: Always
        terminationGracePeriodSeconds: 150 # longer than --drain-timeout
        shareProcessNamespace: true # Ray knows a driver by its process id, and orphans are reaped
        enableServiceLinks: false # or the Service would set BARCA_PORT and the like
        securityContext:
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray # KubeRay takes the first container for Ray's, and gives it its command and probes
            image: barca-project
            lifecycle:
              postStart: # holds back the next container, whose queued runs would fail with no Ray
                exec:
                  command: [sh, -c, "until test -s /tmp/ray/ray_current_cluster; do sleep 1; done"]
              preStop: # Ray stays up until the server has drained
                exec:
                  command:
                    - sh
                    - -c
                    - for lock in .barca/serve.lock .barca/envs/*/serve.lock; do flock "$lock" true; done; true
            volumeMounts:
              - {name: state, mountPath: /app/.barca, subPath: barca}
              - {name: ray-logs, mountPath: /tmp/ray}
              - {name: shared-mem, mountPath: /dev/shm}
            resources:
              requests: {cpu: 2, memory: 8Gi}
              limits: {cpu: 2, memory: 8Gi}
            securityContext:
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
          - name: barca
            image: barca-project
            command: [barca, serve, --host, 0.0.0.0, --port, "8274", --drain-timeout, "120"]
            ports:
              - {name: barca-http, containerPort: 8274}
            envFrom:
              - configMapRef: {name: barca-settings}
              - secretRef: {name: barca-environment, optional: true}
            env:
              - {name: BARCA_LOG, value: json}
              - name: BARCA_TOKEN
                valueFrom:
                  secretKeyRef: {name: barca-tokens, key: barca_token}
              # KubeRay sets the like of these in Ray's own containers only.
              - {name: RAY_ADDRESS, value: auto}
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: barca-tokens, key: auth_token}
            startupProbe:
              httpGet: {path: /health, port: barca-http}
              periodSeconds: 2
              failureThreshold: 150
            readinessProbe:
              httpGet: {path: /health, port: barca-http}
              timeoutSeconds: 5
            livenessProbe:
              httpGet: {path: /health, port: barca-http}
              timeoutSeconds: 5
              failureThreshold: 6
            volumeMounts:
              - {name: state, mountPath: /app/.barca, subPath: barca}
              - {name: ray-logs, mountPath: /tmp/ray}
              - {name: shared-mem, mountPath: /dev/shm}
            resources:
              requests: {cpu: 2, memory: 4Gi}
              limits: {cpu: 2, memory: 4Gi}
            securityContext:
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
        volumes:
          - name: state
            persistentVolumeClaim: {claimName: barca-state}
          # KubeRay's own names, so that it adds no second pair. A driver needs Ray's sockets and memory.
          - name: ray-logs
            emptyDir: {}
          - name: shared-mem
            emptyDir: {medium: Memory, sizeLimit: 4Gi}
  workerGroupSpecs:
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 10
      resources: {cpu_node: "1"} # see settings.yaml
      rayStartParams: {}
      template:
        metadata:
          labels:
            app.kubernetes.io/part-of: barca
            app.kubernetes.io/component: worker
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray
              image: barca-project
              resources:
                requests: {cpu: 4, memory: 16Gi}
                limits: {cpu: 4, memory: 16Gi}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 2
      rayStartParams: {}
      template:
        metadata:
          labels:
            app.kubernetes.io/part-of: barca
            app.kubernetes.io/component: worker
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            seccompProfile: {type: RuntimeDefault}
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray
              image: barca-project
              resources:
                requests: {cpu: 4, memory: 16Gi, nvidia.com/gpu: 1}
                limits: {cpu: 4, memory: 16Gi, nvidia.com/gpu: 1}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
