// The agent has no Slurm and no shared disk. `cluster` is a host in its ~/.ssh/config.
@Library('slurm-launch') _

node('linux') {
    checkout scm
    stage('Multi-node tests') {
        slurmLaunch(profile: 'ci', options: [ssh: 'cluster'], sshAgent: 'cluster-key')
    }
}
