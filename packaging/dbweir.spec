# `cargo xtask package` gives the version, and a tree that holds the files of the .deb.
Name: dbweir
Version: %{dbweir_version}
Release: 1
Summary: eBPF admission gate that keeps a database answering under overload
License: MIT OR Apache-2.0
Requires: systemd
Requires(post): systemd
Requires(preun): systemd

# The files are final.
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio

%description
dbweir lets in as much work as a database can finish, puts short work before
long, and refuses the excess. It is not a proxy, and needs no change to the
server or its clients. Nothing is enforced until a gate is configured.

%install
cp -a %{tree}/. %{buildroot}
mv %{buildroot}/usr/share/zsh/vendor-completions %{buildroot}/usr/share/zsh/site-functions

%post
systemd-sysusers dbweir.conf
if [ "$1" = 1 ]; then systemctl enable dbweir.service || :; fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    if [ "$1" = 1 ]; then systemctl start dbweir.service; else systemctl try-restart dbweir.service; fi || :
fi

%preun
if [ "$1" = 0 ]; then
    systemctl --no-reload disable dbweir.service || :
    if [ -d /run/systemd/system ]; then systemctl stop dbweir.service || :; fi
fi

%postun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then systemctl daemon-reload || :; fi

%files
%defattr(-, root, root, -)
%dir /etc/dbweir
%config(noreplace) /etc/dbweir/dbweir.toml
/usr/bin/dbweir
/usr/lib/systemd/system/dbweir.service
/usr/lib/sysusers.d/dbweir.conf
/usr/share/bash-completion/completions/dbweir
/usr/share/dbweir
/usr/share/fish/vendor_completions.d/dbweir.fish
/usr/share/zsh/site-functions/_dbweir
%doc /usr/share/doc/dbweir
%doc /usr/share/man/man*/*
