# Read by packaging/pack, in the folder where it has laid out the files.
name: crilens
arch: ${ARCH}
version: ${VERSION}
version_schema: none
section: admin
maintainer: The crilens authors
homepage: https://github.com/crilens/crilens
license: Apache-2.0
description: |-
  Explains why a Kubernetes pod is stuck
  A proxy between the kubelet and the container runtime. The package leaves
  the kubelet alone until "crilens install" is run.
contents:
  - {src: crilens, dst: /usr/bin/crilens, file_info: {mode: 0755}}
  - {src: completions/crilens.bash, dst: /usr/share/bash-completion/completions/crilens}
  - {src: completions/crilens.fish, dst: /usr/share/fish/vendor_completions.d/crilens.fish}
  - {src: completions/crilens.zsh, dst: /usr/share/zsh/vendor-completions/_crilens, packager: deb}
  - {src: completions/crilens.zsh, dst: /usr/share/zsh/site-functions/_crilens, packager: rpm}
  - {src: LICENSE, dst: /usr/share/doc/crilens/copyright, packager: deb}
  - {src: LICENSE, dst: /usr/share/licenses/crilens/LICENSE, packager: rpm}
scripts:
  postinstall: ../postinstall
  preremove: ../preremove
