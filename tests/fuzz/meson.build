# These link only in the build that `scripts/test fuzz` configures; others list them for clang-tidy.

# One program per NAME.c. Naming the parsers' files spares compiling the rest of the server.
targets = {
  'archive': [],
  'config_file': [],
  'config_value': [],
  'image_list': ['images/lists/compose.c', 'images/lists/image_list.c', 'images/lists/workload.c',
    'images/lists/yaml_json.c'],
  'manifest': [],
  'path': ['api/path.c'],
  'plan': ['pull/download/plan.c'],
  'proxy': ['client/proxy.c', 'client/address.c', 'client/url.c'],
  'range': ['api/v2/range.c', 'origin/upstream/reply.c'],
  'reference': [],
  'reply': ['origin/upstream/reply.c', 'origin/upstream/challenge.c'],
  's3_xml': ['origin/s3/xml.c'],
  'split': ['derive/layer_reader.c', 'derive/split_plan.c', 'derive/tar_scan.c'],
  'token': ['auth/token.c'],
  'toml': ['node/toml.c', 'node/block.c'],
  'url': ['client/url.c'],
  'yaml_edit': ['node/yaml_edit.c'],
}

entry = static_library('fuzz', 'fuzz.c', dependencies: common, build_by_default: false)
fuzzers = []
foreach name, parsers : targets
  sources = [name + '.c']
  foreach parser : parsers
    sources += meson.project_source_root() / 'registry' / parser
  endforeach
  fuzzers += executable(name, sources,
    dependencies: name == 'archive' ? archive : [config, libarchive, dependency('expat'), dependency('zlib')],
    link_whole: entry,
    link_args: '-fsanitize=fuzzer',
    build_by_default: false,
  )
endforeach
alias_target('fuzzers', fuzzers)
