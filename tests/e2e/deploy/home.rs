//! A reader's folder and shell, for running the manual's commands.

use std::{os::unix::fs::symlink, path::Path, process::Command};

use testbed::{ControlPlane, Scratch, tool};

use crate::support::lab::*;

/// A folder with the project's files, and with the programs that a reader has.
pub struct Home {
    pub files: Scratch,
    kubeconfig: String,
}

impl Home {
    /// kubectl's current context is `management`.
    pub fn new(management: &ControlPlane) -> Self {
        let home = Self { files: Scratch::default(), kubeconfig: management.kubeconfig() };
        let folders = ["deploy", "examples"].map(|folder| std::path::absolute(folder).unwrap());
        for path in folders.into_iter().chain([tool("helm"), tool("kubectl"), INFRALB.into()]) {
            home.link(&path);
        }
        home
    }

    pub fn link(&self, path: &Path) {
        symlink(path, self.files.path(path.file_name().unwrap().to_str().unwrap())).unwrap();
    }

    /// Returns the exit code and the two outputs. Of the test's variables, the shell has only `PATH`.
    pub async fn try_shell(&self, script: &str) -> (i32, String, String) {
        let folder = self.files.path("");
        let mut shell = Command::new("bash");
        shell.args(["-o", "pipefail", "-ec", script]).current_dir(&folder).env_clear();
        shell.env("PATH", format!("{folder}:{}", std::env::var("PATH").unwrap()));
        shell.env("HOME", folder).env("KUBECONFIG", &self.kubeconfig);
        shell.env("CLUSTERCTL_DISABLE_VERSIONCHECK", "true");
        run(shell).await
    }

    pub async fn shell(&self, script: &str) -> String {
        let (code, output, error) = self.try_shell(script).await;
        assert_eq!(code, 0, "{script}\n{output}{error}");
        output
    }
}

/// The code blocks of one language in a page.
pub fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let fence = format!("```{language}\n");
    page.split(&fence).skip(1).map(|rest| rest.split("```").next().unwrap()).collect()
}
