# Made by `raytrain manifest kuberay/jobs/elastic-spot.yaml`. Change that job, not this file.
apiVersion: v1
kind: ConfigMap
metadata:
  name: elastic-spot-raytrain-job
  labels:
    raytrain/run: elastic-spot
data:
  job.yaml: |
    name: elastic-spot
    storage: s3://my-bucket/runs
    model:
      path: meta-llama/Meta-Llama-3-8B-Instruct
      lora: {}
    data:
      train: s3://my-bucket/data/chats.jsonl
    train:
      batch_size: 32
      precision: bf16
      recompute: all
    parallel:
      workers:
      - 1
      - 8
      device: cuda
      shard: node
      retries: 10
      wait: 3600.0
    checkpoint:
      minutes: 5.0
immutable: true
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: elastic-spot
  labels:
    raytrain/run: elastic-spot
spec:
  entrypoint: python -m raytrain_app train /etc/raytrain/job.yaml
  backoffLimit: 10
  preRunningDeadlineSeconds: 4500
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 0
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
      command:
      - /bin/bash
      - -c
      - "--"
      args:
      - trap 'exit 143' TERM; ray kuberay-autoscaler --cluster-name "$RAY_CLUSTER_NAME" --cluster-namespace "$RAY_CLUSTER_NAMESPACE"
        & wait $!
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
      template:
        metadata:
          labels:
            raytrain/run: elastic-spot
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
              value: "100"
            - name: RAY_JOB_STOP_WAIT_TIME_S
              value: "100"
            - name: RAY_USAGE_STATS_ENABLED
              value: "0"
            - name: RAYTRAIN_HOW_TO_DELETE
              value: kubectl delete rayjob,configmap -l raytrain/run=elastic-spot
            - name: RAYTRAIN_ERROR_LOG
              value: s3://my-bucket/runs/.raytrain-errors/elastic-spot.log
            - name: RAYTRAIN_STOP_IF_INVALID
              value: "1"
            - name: RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S
              value: "1"
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: hub
                  key: HF_TOKEN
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
              name: elastic-spot-raytrain-job
          terminationGracePeriodSeconds: 110
          nodeSelector:
            karpenter.sh/capacity-type: on-demand
    workerGroupSpecs:
    - groupName: workers
      replicas: 1
      minReplicas: 1
      maxReplicas: 8
      rayStartParams:
        num-gpus: "1"
      template:
        metadata:
          labels:
            raytrain/run: elastic-spot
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
                cpu: "4"
                memory: 24Gi
                nvidia.com/gpu: "1"
                ephemeral-storage: 45Gi
              limits:
                cpu: "4"
                memory: 24Gi
                nvidia.com/gpu: "1"
            env:
            - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
              value: "100"
            - name: RAY_JOB_STOP_WAIT_TIME_S
              value: "100"
            - name: RAY_USAGE_STATS_ENABLED
              value: "0"
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: hub
                  key: HF_TOKEN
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
              name: elastic-spot-raytrain-job
          terminationGracePeriodSeconds: 110
          nodeSelector:
            karpenter.sh/capacity-type: spot
          tolerations:
          - key: nvidia.com/gpu
            operator: Exists
            effect: NoSchedule
  submitterConfig:
    backoffLimit: 2
  submitterPodTemplate:
    metadata:
      labels:
        raytrain/run: elastic-spot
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
      nodeSelector:
        karpenter.sh/capacity-type: on-demand
      restartPolicy: Never
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            podAffinityTerm:
              labelSelector:
                matchLabels:
                  raytrain/run: elastic-spot
                  ray.io/node-type: head
              topologyKey: kubernetes.io/hostname
