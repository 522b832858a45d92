//! Small JSON files that outlive the daemon. Each is replaced whole, so a crash leaves either the
//! old one or the new.

use std::{
    env, fs,
    io::{ErrorKind, Write},
    marker::PhantomData,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// The format of the files that carry one.
const VERSION: u32 = 1;

#[derive(Clone)]
pub struct StateFile<T> {
    path: PathBuf,
    content: PhantomData<fn(T) -> T>,
}

/// Content that says which format it is in.
#[derive(Clone, Serialize, Deserialize)]
pub struct Versioned<T> {
    version: u32,
    content: T,
}

impl<T: Serialize + DeserializeOwned> StateFile<T> {
    /// For what a reboot makes void.
    pub fn beside(control_socket: &Path, name: &str) -> Self {
        Self { path: control_socket.with_added_extension(name), content: PhantomData }
    }

    /// None if there is no such file.
    pub fn read(&self) -> Result<Option<T>> {
        let content = match fs::read(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => bytes.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
        };
        content.with_context(|| format!("cannot read {}", self.path.display()))
    }

    /// None removes the file.
    pub fn write(&self, content: Option<&T>) -> Result<()> {
        let write = || {
            let Some(content) = content else {
                return if self.path.exists() { fs::remove_file(&self.path) } else { Ok(()) };
            };
            // One name for all drafts, so that crashes cannot pile them up.
            let draft = self.path.with_added_extension("new");
            let mut options = fs::File::options();
            let mut file =
                options.write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
            file.write_all(&serde_json::to_vec(content)?)?;
            file.sync_data()?;
            fs::rename(draft, &self.path)
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }
}

impl<T: Serialize + DeserializeOwned + Default> StateFile<Versioned<T>> {
    /// For what should outlast a reboot too, as it does in a service's state directory.
    pub fn lasting(control_socket: &Path, name: &str) -> Self {
        match env::var_os("STATE_DIRECTORY") {
            Some(dir) => Self { path: Path::new(&dir).join(name), content: PhantomData },
            None => Self::beside(control_socket, name),
        }
    }

    /// A file that cannot be used is warned of. It must not keep a gate from starting.
    pub fn load(&self) -> T {
        let load = || {
            let any = StateFile { path: self.path.clone(), content: PhantomData };
            let Some(Versioned::<serde_json::Value> { version, content }) = any.read()? else {
                return Ok(T::default());
            };
            let path = self.path.display();
            ensure!(version == VERSION, "{path} is in format {version}, not {VERSION}");
            serde_json::from_value(content).with_context(|| format!("cannot read {path}"))
        };
        load().inspect_err(|error| tracing::warn!("starting afresh: {error:#}")).unwrap_or_default()
    }

    pub fn save(&self, content: T) -> Result<()> {
        self.write(Some(&Versioned { version: VERSION, content }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_file_of_this_version_is_believed() {
        let dir = tempfile::tempdir().unwrap();
        let file = StateFile::<Versioned<Vec<u32>>>::beside(&dir.path().join("socket"), "state");
        file.save(vec![7]).unwrap();
        fs::write(dir.path().join("socket.state.new"), "{\"vers").unwrap();
        assert_eq!(file.load(), [7]);
        for bad in ["", "{\"version\":1,\"content\":[7", "{\"version\":2,\"content\":[7]}"] {
            fs::write(&file.path, bad).unwrap();
            assert_eq!(file.load(), [0; 0], "{bad}");
        }
    }
}
