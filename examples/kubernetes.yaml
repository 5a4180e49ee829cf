# Fine-tune on two nodes that share no disk. docs/guides/kubernetes.md says what to change.
apiVersion: v1
kind: ConfigMap
metadata: {name: megasp}
data:
  run.yaml: |
    model: s3://team/models/base
    sft: true
    data_path: s3://team/data/chats.jsonl
    global_batch_size: 64
    save: s3://team/runs/mine
    async_save: true
    most_recent_k: 3
---
# This gives the first pod the name megasp-0.megasp, at which the others meet it.
apiVersion: v1
kind: Service
metadata: {name: megasp}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: megasp}
---
apiVersion: batch/v1
kind: Job
metadata: {name: megasp}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 20  # One failure restarts every pod's container, and each restart counts.
  template:
    spec:
      subdomain: megasp
      restartPolicy: OnFailure
      terminationGracePeriodSeconds: 660  # Longer than --shutdown-timeout, so that an evicted pod can save.
      containers:
        - name: train
          image: YOUR_IMAGE
          command:
            - torchrun
            - --nnodes=2
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --nproc-per-node=8
            - --master-addr=megasp-0.megasp
            - --master-port=29500
            - --shutdown-timeout=600
            - --module
            - megasp
            - train
            - /config/run.yaml
          env:
            - {name: XDG_CACHE_HOME, value: /cache}
            - {name: GLOO_SOCKET_IFNAME, value: eth0}
          envFrom:
            - secretRef: {name: megasp-store}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: config, mountPath: /config}
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: config, configMap: {name: megasp}}
        - {name: cache, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}  # NCCL needs more than a container's default.
