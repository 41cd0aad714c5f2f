// A test list and waives, in two shards, each its own Slurm job over ssh.
// On a login node, leave out `ssh` and `sshAgent`.
@Library('slurm-launch') _

int splits = 2

node('linux') {
    checkout scm
    Map shards = [:]
    List runDirs = []
    for (int i = 1; i <= splits; i++) {
        int group = i
        shards["shard ${group}".toString()] = {
            Map result = slurmLaunch(
                name: "shard-${group}",
                profile: 'ci',
                sshAgent: 'cluster-key',
                options: [ssh: 'cluster', testList: 'ci/tests.txt', waives: 'ci/waives.txt', splits: splits, group: group],
            )
            runDirs.add(result.runDir)
        }
    }
    stage('Multi-node tests') {
        parallel shards
    }
    stage('One report') {
        // Commit merged/durations.json and name it with durationsPath, to balance the shards by time.
        sh(script: "slurm-launch report --output merged ${runDirs.join(' ')}".toString(), returnStatus: true)
        archiveArtifacts(artifacts: 'merged/**')
    }
}
