# Static, so that only the tar reader and these filters are linked. The shared library loads libxml2
# and ICU, which are larger than all the rest of the image. The libraries for the rarer compressions
# are static too, so that a server does not load them.
libarchive = cc.find_library('archive', static: true, has_headers: 'archive.h')

archive_needs = [common, libarchive, dependency('libzstd'), dependency('zlib')]
foreach name : ['bz2', 'lz4', 'lzma']
  archive_needs += cc.find_library(name, static: true)
endforeach

archive = declare_dependency(
  dependencies: archive_needs,
  link_with: static_library('image_archive',
    'byte_source.c', 'contents.c', 'distribution.c', 'docker_save.c', 'entries.c', 'images.c',
    'layout.c', 'layout_writer.c', 'tar_header.c',
    dependencies: archive_needs,
  ),
)
