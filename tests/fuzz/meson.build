# These link only in the build that `scripts/test fuzz` configures; others list them for clang-tidy.

# One program per NAME.c. Naming the parsers' files spares compiling the rest of the server.
targets = {
  'config_file': [],
  'config_value': [],
  'image_list': ['images/compose.c', 'images/image_list.c', 'images/workload.c',
    'images/yaml_json.c'],
  'manifest': [],
  'path': ['api/path.c', 'api/params.c'],
  'plan': ['cache/download/plan.c'],
  'proxy': ['upstream/proxy.c', 'upstream/address.c', 'upstream/url.c'],
  'range': ['api/range.c', 'upstream/reply.c'],
  'reference': [],
  'reply': ['upstream/reply.c', 'upstream/challenge.c'],
  'token': ['api/token.c'],
  'toml': ['node/toml.c', 'node/block.c'],
  'url': ['upstream/url.c'],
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
    dependencies: upstream_needs,
    link_whole: entry,
    link_args: '-fsanitize=fuzzer',
    build_by_default: false,
  )
endforeach
alias_target('fuzzers', fuzzers)
