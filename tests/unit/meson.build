cmocka = dependency('cmocka', required: false)
if not cmocka.found()
  subdir_done()
endif

# One program per NAME_test.c, with the library that it tests.
units = {
  'upstream_logins': upstream,
  'upstream_replies': upstream,
  'upstream_routes': upstream,
  'certificate': net,
  'relay': net,
  'node': node,
  'variant': cache,
  'common': common,
  'request_parsers': api,
  'store': storage,
  'reference': common,
  'manifest': common,
  'config': config,
  'config_values': config,
}

foreach name, library : units
  test(name, executable(name + '_test', name + '_test.c',
    dependencies: [library, cmocka],
    c_args: '-DSOURCE_ROOT="@0@"'.format(meson.project_source_root()),
    build_by_default: false,
  ), timeout: 120)
endforeach
