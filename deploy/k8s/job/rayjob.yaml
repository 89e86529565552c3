# The job's pods go when it ends. Its results stay: in the store, and in the server's ledger.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: barca-once
spec:
  entrypoint: barca get --agent
  backoffLimit: 0 # a second attempt would repeat the tasks that had finished
  activeDeadlineSeconds: 21600
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  submitterPodTemplate:
    metadata:
      labels:
        app.kubernetes.io/part-of: barca
        app.kubernetes.io/component: submitter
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
        - name: submitter
          image: barca-project
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {cpu: 500m, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
  rayClusterSpec:
    rayVersion: 2.61.0 # without it KubeRay passes on no token
    authOptions: {mode: token, secretName: barca-tokens}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      resources:
        requests: {cpu: 500m, memory: 512Mi}
        limits: {cpu: 500m, memory: 512Mi}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        metadata:
          labels:
            app.kubernetes.io/part-of: barca
            app.kubernetes.io/component: job
        spec:
          restartPolicy: Never
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray # the entrypoint runs here, with these variables and KubeRay's RAY_ADDRESS
              image: barca-project
              envFrom:
                - configMapRef: {name: barca-settings}
                - secretRef: {name: barca-environment, optional: true}
              env:
                - {name: BARCA_SERVER, value: "http://barca:8274"}
                - name: BARCA_TOKEN
                  valueFrom:
                    secretKeyRef: {name: barca-tokens, key: barca_token}
              resources:
                requests: {cpu: 2, memory: 8Gi}
                limits: {cpu: 2, memory: 8Gi}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 10
        resources: {cpu_node: "1"} # see ../settings.yaml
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
