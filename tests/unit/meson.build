cmocka = dependency('cmocka', required: false)
if not cmocka.found()
  subdir_done()
endif

# One program per NAME_test.c, with the library that it tests.
units = {
}

foreach name, library : units
  test(name, executable(name + '_test', name + '_test.c',
    dependencies: [library, cmocka],
    build_by_default: false,
  ), timeout: 120)
endforeach
