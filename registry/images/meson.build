images_needs = [pull]

images = declare_dependency(
  dependencies: images_needs,
  link_with: static_library('images',
    'attachments.c', 'completion.c', 'image_fetch.c', 'pod_api.c', 'listing.c', 'image_task.c',
    'pods.c', 'preload.c', 'removal.c', 'stored_image.c', 'verify_job.c', 'warm_job.c',
    'adoption.c', 'bucket_graph.c', 'catalog.c', 'details.c', 'pulls.c', 'repo_graph.c',
    'retention/batch.c', 'retention/bucket_batch.c', 'retention/policy.c', 'retention/prune.c',
    'retention/running.c', 'retention/schedule.c', 'usage.c',
    'bucket_images.c', 'move_job.c', 'import_blob.c',
    'lists/compose.c', 'lists/image_list.c', 'lists/workload.c', 'lists/yaml_json.c',
    dependencies: images_needs,
  ),
)
