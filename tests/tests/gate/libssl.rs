//! The gate reads encrypted replies through a probe on the server's own libssl.

use anyhow::Result;
use lab::{Lab, postgres::mapped_libssl, wire::tls::Version};

#[test]
fn the_lab_s_server_maps_only_its_private_copy() -> Result<()> {
    for version in [Version::Tls12, Version::Tls13] {
        let lab = Lab::encrypted(version)?;
        let mut session = lab.connect()?;
        let backend = session.value("SELECT pg_backend_pid()")?;
        let spoken = format!("SELECT version FROM pg_stat_ssl WHERE pid = {backend}");
        assert_eq!(session.value(&spoken)?, version.name());

        let private = lab.database.libssl()?;
        assert!(private.starts_with(lab.dir()) && !private.is_symlink());
        assert_eq!(mapped_libssl(&backend)?, [private].into());
    }
    Ok(())
}
