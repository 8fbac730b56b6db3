doctor_needs = [pull]

doctor = declare_dependency(
  dependencies: doctor_needs,
  link_with: static_library('doctor',
    'diagnosis.c', 'upstream_probe.c',
    dependencies: doctor_needs,
  ),
)
