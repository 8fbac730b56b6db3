fleet_needs = [activity, derive, images, push]

fleet = declare_dependency(
  dependencies: fleet_needs,
  link_with: static_library('fleet',
    'answer.c', 'listing.c', 'removal.c', 'takeover.c', 'variants.c', 'warm.c',
    dependencies: fleet_needs,
  ),
)
