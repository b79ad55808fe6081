# Made by `raytrain manifest kuberay/jobs/t5.yaml`. Change that job, not this file.
apiVersion: v1
kind: ConfigMap
metadata:
  name: t5-raytrain-job
  labels:
    raytrain/run: t5
data:
  job.yaml: |
    name: t5
    storage: s3://my-bucket/runs
    model:
      path: google-t5/t5-small
    data:
      train: /opt/raytrain/data/tickets-train.jsonl
      eval: /opt/raytrain/data/tickets-eval.jsonl
      prompt: 'summarize: {ticket}'
      completion: '{summary}'
    train:
      batch_size: 8
      epochs: 4
    parallel:
      workers: 4
      device: cuda
      shard: node
    eval:
      metrics:
      - rouge
      max_new_tokens: 24
immutable: true
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: t5
  labels:
    raytrain/run: t5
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
            raytrain/run: t5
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
            image: raytrain:cuda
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
              value: kubectl delete rayjob,configmap -l raytrain/run=t5
            - name: RAYTRAIN_ERROR_LOG
              value: s3://my-bucket/runs/.raytrain-errors/t5.log
            - name: RAYTRAIN_STOP_IF_INVALID
              value: "1"
            - name: RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S
              value: "1"
            - name: AWS_ACCESS_KEY_ID
              valueFrom:
                secretKeyRef:
                  name: s3
                  key: AWS_ACCESS_KEY_ID
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom:
                secretKeyRef:
                  name: s3
                  key: AWS_SECRET_ACCESS_KEY
            volumeMounts:
            - name: job
              mountPath: /etc/raytrain
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
          volumes:
          - name: job
            configMap:
              name: t5-raytrain-job
          terminationGracePeriodSeconds: 300
    workerGroupSpecs:
    - groupName: workers
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams:
        num-gpus: "2"
      template:
        metadata:
          labels:
            raytrain/run: t5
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
            image: raytrain:cuda
            command:
            - env
            - --block-signal=TERM
            - python
            - -m
            - raytrain_app.launch.pod.ray_node
            - worker
            resources:
              requests:
                cpu: "8"
                memory: 48Gi
                nvidia.com/gpu: "2"
                ephemeral-storage: 7Gi
              limits:
                cpu: "8"
                memory: 48Gi
                nvidia.com/gpu: "2"
            env:
            - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
              value: "290"
            - name: RAY_JOB_STOP_WAIT_TIME_S
              value: "290"
            - name: RAY_USAGE_STATS_ENABLED
              value: "0"
            - name: AWS_ACCESS_KEY_ID
              valueFrom:
                secretKeyRef:
                  name: s3
                  key: AWS_ACCESS_KEY_ID
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom:
                secretKeyRef:
                  name: s3
                  key: AWS_SECRET_ACCESS_KEY
            volumeMounts:
            - name: job
              mountPath: /etc/raytrain
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
          volumes:
          - name: job
            configMap:
              name: t5-raytrain-job
          terminationGracePeriodSeconds: 300
  submitterConfig:
    backoffLimit: 2
  submitterPodTemplate:
    metadata:
      labels:
        raytrain/run: t5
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
        image: raytrain:cuda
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
                  raytrain/run: t5
                  ray.io/node-type: head
              topologyKey: kubernetes.io/hostname
