# A KubeRay job on autoscaled workers. Not run: check it against your operator's version.
# The image has shardmill installed with its s3 extra, and the service account grants access to the buckets.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tokenize-web
spec:
  entrypoint: shardmill tokenize s3://corpus/web --tokenizer openai-community/gpt2 --out s3://sets/web
  backoffLimit: 3 # each new attempt resumes
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # the head only drives; keep it off spot machines
      template:
        spec:
          serviceAccountName: shardmill
          containers:
            - name: head
              image: YOUR_IMAGE
              resources:
                limits: { cpu: 4, memory: 16Gi }
    workerGroupSpecs:
      - groupName: workers
        replicas: 0
        minReplicas: 0
        maxReplicas: 200
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: shardmill
            containers:
              - name: worker
                image: YOUR_IMAGE
                resources:
                  limits: { cpu: 16, memory: 24Gi } # 1 GB for each core, and room for Ray
