activity_needs = [pull]

activity = declare_dependency(
  dependencies: activity_needs,
  link_with: static_library('activity',
    'activity.c', 'failures.c', 'members.c', 'nodes.c', 'pulls.c', 'rollouts.c', 'snapshot.c',
    dependencies: activity_needs,
  ),
)
