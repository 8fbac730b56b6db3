project('stowage', 'c',
  version: '0.2.0',
  license: 'Apache-2.0',
  meson_version: '>=0.61',
  default_options: ['c_std=gnu11', 'warning_level=2', 'buildtype=debugoptimized', 'b_pie=true'],
)

cc = meson.get_compiler('c')

add_project_arguments(
  '-D_GNU_SOURCE',
  '-D_FILE_OFFSET_BITS=64',
  '-DSTOWAGE_VERSION="@0@"'.format(meson.project_version()),
  cc.get_supported_arguments(
    '-Wshadow', '-Wformat=2', '-Wvla', '-Wundef', '-Wwrite-strings', '-Wstrict-prototypes',
    '-Wmissing-prototypes', '-Wimplicit-fallthrough', '-Wno-missing-field-initializers',
    # Messages are cut to their buffers on purpose.
    '-Wno-format-truncation',
    '-fstack-protector-strong', '-fstack-clash-protection', '-fcf-protection',
    '-mbranch-protection=standard',
  ),
  language: 'c',
)
# Fortified calls need the optimiser, and bypass the sanitizers' interceptors.
if get_option('optimization') != '0' and get_option('b_sanitize') == 'none'
  add_project_arguments('-U_FORTIFY_SOURCE', '-D_FORTIFY_SOURCE=2', language: 'c')
endif
add_project_link_arguments(
  cc.get_supported_link_arguments('-Wl,-z,relro', '-Wl,-z,now', '-Wl,-z,noexecstack'),
  language: 'c',
)

root = include_directories('.')

# Each folder is a static library that may use only those above it in this list.
subdir('common')
subdir('storage')
subdir('registry/archive')
subdir('registry/client')
subdir('registry/config')
subdir('registry/origin')
subdir('registry/node')
subdir('registry/bucket')
subdir('registry/pull')
subdir('registry/push')
subdir('registry/derive')
subdir('registry/images')
subdir('registry/activity')
subdir('registry/fleet')
subdir('registry/doctor')
subdir('registry/auth')
subdir('registry/net')
subdir('registry/api')
subdir('registry/cli')

subdir('deploy')
subdir('tests/unit')
subdir('tests/fuzz')

# The tests compile this themselves, without sanitizers. It is listed for clang-tidy.
shared_module('faulty_disk', 'tests/e2e/harness/faulty_disk.c', build_by_default: false)

executable('simulate_peers', 'bench/simulate_peers.c', dependencies: origin, build_by_default: false)
