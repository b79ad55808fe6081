# Made by `raytrain manifest kuberay/jobs/quickstart.yaml`. Change that job, not this file.
apiVersion: v1
kind: ConfigMap
metadata:
  name: quickstart-raytrain-job
  labels:
    raytrain/run: quickstart
data:
  job.yaml: |
    name: quickstart
    storage: /mnt/raytrain/runs
    model:
      path: HuggingFaceTB/SmolLM2-135M-Instruct
      lora: {}
    data:
      train: /opt/raytrain/data/notes-train.jsonl
      eval: /opt/raytrain/data/notes-eval.jsonl
      prompt: '{note}'
      completion: '{event}'
      system: Turn the note into a calendar event.
    train:
      batch_size: 8
      learning_rate: 0.001
    parallel:
      workers: 2
      device: cpu
      threads: 2
immutable: true
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: quickstart
  labels:
    raytrain/run: quickstart
spec:
  entrypoint: python -m raytrain_app train /etc/raytrain/job.yaml
  backoffLimit: 3
  preRunningDeadlineSeconds: 1500
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 0
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
      template:
        metadata:
          labels:
            raytrain/run: quickstart
          annotations:
            sidecar.istio.io/inject: 'false'
            karpenter.sh/do-not-disrupt: 'true'
            cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
            ray.io/overwrite-container-cmd: 'true'
        spec:
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          containers:
          - name: ray-head
            image: raytrain:cpu
            command:
            - env
            - --block-signal=TERM
            - python
            - -m
            - raytrain_app.launch.pod.ray_node
            - head
            resources:
              requests:
                cpu: "2"
                memory: 8Gi
                ephemeral-storage: 5Gi
              limits:
                cpu: "2"
                memory: 8Gi
            env:
            - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
              value: "290"
            - name: RAY_JOB_STOP_WAIT_TIME_S
              value: "290"
            - name: RAY_USAGE_STATS_ENABLED
              value: "0"
            - name: RAYTRAIN_HOW_TO_DELETE
              value: kubectl delete rayjob,configmap -l raytrain/run=quickstart
            - name: RAYTRAIN_ERROR_LOG
              value: /mnt/raytrain/runs/.raytrain-errors/quickstart.log
            - name: RAYTRAIN_STOP_IF_INVALID
              value: "1"
            - name: RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S
              value: "1"
            volumeMounts:
            - name: job
              mountPath: /etc/raytrain
            - name: volume
              mountPath: /mnt/raytrain
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
          volumes:
          - name: job
            configMap:
              name: quickstart-raytrain-job
          - name: volume
            persistentVolumeClaim:
              claimName: raytrain
          terminationGracePeriodSeconds: 300
    workerGroupSpecs:
    - groupName: workers
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams:
        num-cpus: "1"
      template:
        metadata:
          labels:
            raytrain/run: quickstart
          annotations:
            sidecar.istio.io/inject: 'false'
            karpenter.sh/do-not-disrupt: 'true'
            cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
            ray.io/overwrite-container-cmd: 'true'
        spec:
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          containers:
          - name: ray-worker
            image: raytrain:cpu
            command:
            - env
            - --block-signal=TERM
            - python
            - -m
            - raytrain_app.launch.pod.ray_node
            - worker
            resources:
              requests:
                cpu: "2"
                memory: 6Gi
                ephemeral-storage: 7Gi
              limits:
                cpu: "2"
                memory: 6Gi
            env:
            - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
              value: "290"
            - name: RAY_JOB_STOP_WAIT_TIME_S
              value: "290"
            - name: RAY_USAGE_STATS_ENABLED
              value: "0"
            - name: RAYTRAIN_CPUS
              value: "2"
            volumeMounts:
            - name: job
              mountPath: /etc/raytrain
            - name: volume
              mountPath: /mnt/raytrain
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
          volumes:
          - name: job
            configMap:
              name: quickstart-raytrain-job
          - name: volume
            persistentVolumeClaim:
              claimName: raytrain
          terminationGracePeriodSeconds: 300
  submitterConfig:
    backoffLimit: 2
  submitterPodTemplate:
    metadata:
      labels:
        raytrain/run: quickstart
      annotations:
        sidecar.istio.io/inject: 'false'
        karpenter.sh/do-not-disrupt: 'true'
        cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
        ray.io/overwrite-container-cmd: 'true'
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: ray-job-submitter
        image: raytrain:cpu
        resources:
          requests:
            cpu: "1"
            memory: 1Gi
          limits:
            cpu: "1"
            memory: 1Gi
        livenessProbe:
          exec:
            command:
            - python
            - -c
            - import os, urllib.request; urllib.request.urlopen('http://' + os.environ['RAY_DASHBOARD_ADDRESS'] + '/api/gcs_healthz')
          periodSeconds: 10
          timeoutSeconds: 8
          failureThreshold: 5
          terminationGracePeriodSeconds: 1
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
      restartPolicy: Never
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            podAffinityTerm:
              labelSelector:
                matchLabels:
                  raytrain/run: quickstart
                  ray.io/node-type: head
              topologyKey: kubernetes.io/hostname
