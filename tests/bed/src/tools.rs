//! Finds, or fetches and caches, the pinned programs.

use std::{
    env,
    fmt::Write,
    fs::{self, File},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

const KUBERNETES: &str = "1.34.3";
const ETCD: &str = "3.4.16";
const GRPCURL: &str = "1.9.3";
const TRAEFIK: &str = "3.7.1";
const HELM: &str = "4.2.0";

/// The path of `etcd`, `grpcurl`, `helm`, `kubectl`, `kube-apiserver`, `kube-controller-manager`,
/// `kube-proxy` or `traefik`. `INFRALB_TEST_BINARIES` names a folder that has them ready.
pub fn tool(name: &str) -> PathBuf {
    find(name).unwrap_or_else(|error| panic!("cannot get {name}: {error:#}"))
}

fn find(name: &str) -> Result<PathBuf> {
    if let Some(folder) = env::var_os("INFRALB_TEST_BINARIES") {
        let path = Path::new(&folder).join(name);
        ensure!(path.is_file(), "INFRALB_TEST_BINARIES is set, and there is no {}", path.display());
        return Ok(std::path::absolute(path)?);
    }
    let (package, version) = match name {
        "etcd" => ("etcd", ETCD),
        "grpcurl" => ("grpcurl", GRPCURL),
        "traefik" => ("traefik", TRAEFIK),
        "helm" => ("kubernetes-helm", HELM),
        "kubectl" => ("kubernetes-client", KUBERNETES),
        "kube-proxy" => ("kubernetes-node", KUBERNETES),
        _ => ("kubernetes-server", KUBERNETES),
    };
    let cache = dirs::cache_dir()
        .context("there is no cache folder; set INFRALB_TEST_BINARIES")?
        .join("infralb");
    fs::create_dir_all(&cache)?;
    let prefix = cache.join(format!("{package}-{version}"));
    let (program, complete) =
        (prefix.join("bin").join(name), prefix.join(format!("{name}.complete")));
    let lock = File::create(cache.join("lock"))?;
    lock.lock()?;
    if !complete.exists() {
        // Past the test harness, which would keep this back until the end.
        std::io::Write::write_all(
            &mut std::io::stderr(),
            format!("Fetching {name} {version} into {}\n", prefix.display()).as_bytes(),
        )?;
        if Command::new("micromamba").arg("--version").output().is_err() {
            download(&release(name, version)?, &program)?;
        } else if !(program.exists() && prefix.join("conda-meta").exists()) {
            let verb = if prefix.join("conda-meta").exists() { "install" } else { "create" };
            let mut install = Command::new("micromamba");
            install.args([
                verb,
                "--yes",
                "--override-channels",
                "--channel",
                "conda-forge",
                "--prefix",
            ]);
            run(install.arg(&prefix).arg(format!("{package}={version}")))?;
        }
        File::create(complete)?;
    }
    Ok(program)
}

/// A program in its project's own release.
struct Release {
    url: String,
    checksums: String,
    /// Its path in the archive, if `url` is one.
    member: Option<String>,
}

fn release(name: &str, version: &str) -> Result<Release> {
    ensure!(
        env::consts::OS == "linux",
        "kube-apiserver is released for Linux only; set INFRALB_TEST_BINARIES"
    );
    let (arch, grpcurl_arch) =
        if env::consts::ARCH == "aarch64" { ("arm64", "arm64") } else { ("amd64", "x86_64") };
    Ok(match name {
        "etcd" => {
            let (base, folder) = (
                format!("https://github.com/etcd-io/etcd/releases/download/v{version}"),
                format!("etcd-v{version}-linux-{arch}"),
            );
            Release {
                url: format!("{base}/{folder}.tar.gz"),
                checksums: format!("{base}/SHA256SUMS"),
                member: Some(format!("{folder}/etcd")),
            }
        }
        "grpcurl" => {
            let base = format!(
                "https://github.com/fullstorydev/grpcurl/releases/download/v{version}/grpcurl_{version}"
            );
            Release {
                url: format!("{base}_linux_{grpcurl_arch}.tar.gz"),
                checksums: format!("{base}_checksums.txt"),
                member: Some("grpcurl".into()),
            }
        }
        "traefik" => anyhow::bail!("install micromamba, or set INFRALB_TEST_BINARIES"),
        "helm" => {
            let url = format!("https://get.helm.sh/helm-v{version}-linux-{arch}.tar.gz");
            let member = Some(format!("linux-{arch}/helm"));
            Release { checksums: format!("{url}.sha256sum"), url, member }
        }
        _ => {
            let url = format!("https://dl.k8s.io/release/v{version}/bin/linux/{arch}/{name}");
            Release { checksums: format!("{url}.sha256"), url, member: None }
        }
    })
}

fn download(release: &Release, program: &Path) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let fetch = |url: &str, name: &str| -> Result<PathBuf> {
        let path = scratch.path().join(name);
        run(Command::new("curl")
            .args(["--fail", "--location", "--silent", "--show-error", "--output"])
            .arg(&path)
            .arg(url))?;
        Ok(path)
    };
    let (checksums, fetched) = (
        fs::read_to_string(fetch(&release.checksums, "checksums")?)?,
        fetch(&release.url, "fetched")?,
    );
    let digest = Sha256::digest(fs::read(&fetched)?)
        .iter()
        .try_fold(String::new(), |mut hex, byte| write!(hex, "{byte:02x}").map(|()| hex))?;
    let file = release.url.rsplit('/').next().unwrap_or_default();
    let vouched = checksums
        .lines()
        .filter_map(|line| line.strip_prefix(&digest))
        .any(|rest| rest.trim().is_empty() || rest.ends_with(file));
    ensure!(
        vouched,
        "{} has the SHA-256 {digest}, which {} does not list",
        release.url,
        release.checksums
    );
    if let Some(member) = &release.member {
        run(Command::new("tar")
            .arg("-xzf")
            .arg(&fetched)
            .arg("-C")
            .arg(scratch.path())
            .arg(member))?;
    }
    fs::create_dir_all(program.parent().context("no folder")?)?;
    fs::copy(
        release.member.as_ref().map_or(fetched, |member| scratch.path().join(member)),
        program,
    )?;
    Ok(fs::set_permissions(program, fs::Permissions::from_mode(0o755))?)
}

/// Shows what the command has printed only if it fails.
fn run(command: &mut Command) -> Result<()> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let printed = [output.stdout, output.stderr].concat();
    ensure!(
        output.status.success(),
        "{command:?} ended with {}:\n{}",
        output.status,
        String::from_utf8_lossy(&printed)
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_download_is_installed_only_if_its_checksum_is_listed() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        fs::write(at("tool"), "program").unwrap();
        run(Command::new("sh")
            .current_dir(folder.path())
            .args(["-c", "tar -czf tool.tgz tool && sha256sum tool.tgz > sums"]))
        .unwrap();
        let url = |name: &str| format!("file://{}", at(name).display());
        let release =
            Release { url: url("tool.tgz"), checksums: url("sums"), member: Some("tool".into()) };
        download(&release, &at("bin/good")).unwrap();
        assert_eq!(fs::read_to_string(at("bin/good")).unwrap(), "program");

        fs::write(at("tool.tgz"), "tampered").unwrap();
        assert!(
            download(&release, &at("bin/bad")).unwrap_err().to_string().contains("does not list")
        );
        assert!(!at("bin/bad").exists());
    }
}
