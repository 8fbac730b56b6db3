# What `meson install` adds to the binary.
prefix = get_option('prefix')
datadir = get_option('datadir')
docdir = datadir / 'doc' / 'stowage'
example = meson.project_source_root() / 'config.example'

paths = {
  'BINDIR': prefix / get_option('bindir'),
  'SYSCONFDIR': prefix / get_option('sysconfdir'),
  'DOCDIR': prefix / docdir,
  'VERSION': meson.project_version(),
}

install_man(configure_file(input: 'stowage.1.in', output: 'stowage.1', configuration: paths))
install_data(example, 'alerts.yaml', 'dashboard.json', 'haproxy.cfg', install_dir: docdir)
install_data('completion/stowage.bash', rename: 'stowage',
  install_dir: datadir / 'bash-completion' / 'completions')
install_data('completion/stowage.zsh', rename: '_stowage',
  install_dir: datadir / 'zsh' / 'site-functions')

# systemd looks in lib, whatever libdir is.
configure_file(input: 'systemd/stowage.service.in', output: 'stowage.service',
  configuration: paths, install_dir: 'lib' / 'systemd' / 'system')
install_data('systemd/sysusers.conf', rename: 'stowage.conf', install_dir: 'lib' / 'sysusers.d')

# The unit needs a config file, and an operator's own is never replaced.
meson.add_install_script('sh', '-c', '[ -e "$DESTDIR$1" ] || install -D -m 644 "$0" "$DESTDIR$1"',
  example, paths['SYSCONFDIR'] / 'stowage' / 'config.yaml')
